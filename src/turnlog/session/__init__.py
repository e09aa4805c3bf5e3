"""What a session is: its entries, their fold, and the views of it. No I/O and no asyncio."""
