"""A stand-in for the airline's own systems: reservations, and a payment gateway.

Replace it with your clients. All that the desk asks of them is that a transaction can be looked
up by the reference that it was made with.
"""

from dataclasses import dataclass, replace
from datetime import date, timedelta

BAG_CENTS = 3500


@dataclass(frozen=True)
class Booking:
    code: str
    route: str
    day: date
    fare_cents: int
    change_fee_cents: int
    bags: int = 0
    cancelled: bool = False


@dataclass(frozen=True)
class Receipt:
    booking: Booking
    charged_cents: int = 0
    refunded_cents: int = 0


class Airline:
    """It lives in memory, and gives each customer the same two bookings.

    Attributes:
        receipts: Every transaction, by its reference.
        hangs_up: Whether the gateway drops the line once it has charged for a bag.
    """

    def __init__(self) -> None:
        self.receipts: dict[str, Receipt] = {}
        self.hangs_up = True
        self._bookings: dict[str, dict[str, Booking]] = {}

    def bookings(self, customer: str) -> dict[str, Booking]:
        soon = date.today() + timedelta(days=14)
        samples = {
            "TL100": Booking("TL100", "Lisbon to Oslo", soon, 24000, 5000),
            "TL200": Booking("TL200", "Oslo to Tokyo", soon + timedelta(days=7), 81000, 0),
        }
        return self._bookings.setdefault(customer, samples)

    def cancel(self, customer: str, code: str, reference: str) -> Receipt:
        booking = replace(self.bookings(customer)[code], cancelled=True)
        return self._keep(customer, reference, Receipt(booking, refunded_cents=booking.fare_cents))

    def move(self, customer: str, code: str, day: date, fee_cents: int, reference: str) -> Receipt:
        booking = replace(self.bookings(customer)[code], day=day)
        return self._keep(customer, reference, Receipt(booking, fee_cents))

    def add_bag(self, customer: str, code: str, reference: str) -> Receipt:
        booking = self.bookings(customer)[code]
        receipt = Receipt(replace(booking, bags=booking.bags + 1), BAG_CENTS)
        self._keep(customer, reference, receipt)
        if self.hangs_up:
            raise ConnectionError("the payment gateway hung up")
        return receipt

    def _keep(self, customer: str, reference: str, receipt: Receipt) -> Receipt:
        self.bookings(customer)[receipt.booking.code] = receipt.booking
        self.receipts[reference] = receipt
        return receipt
