"""Running turns: the writer, the loop, and the model step and tool call that it drives."""
