"""Standard output: lines that stay, and below them a draft that can be taken back."""

from collections.abc import Sequence

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.control import Control
from rich.segment import ControlType, Segment, Segments
from rich.style import Style
from rich.text import Text

from turnlog.cli.text import one_line, plain

_ERASE_ROW = (ControlType.ERASE_IN_LINE, 2)


class Screen:
    """Whatever it is given is printed as text, never as markup or as an escape sequence."""

    def __init__(self) -> None:
        self._console = Console(soft_wrap=True)
        self._draft: list[tuple[str, str, list[str]]] = []  # an owner, a style and its pieces

    @property
    def live(self) -> bool:
        """Whether what is printed can be erased."""
        return self._console.is_terminal and not self._console.is_dumb_terminal

    def line(self, text: str = "", style: str = "", margin: str = "") -> None:
        """Print for good, with `margin` before each line. The draft so far stays too."""
        self.keep()
        before = [Segment(one_line(margin) + " ", Style.parse("dim"))] if margin else []
        rows = (Segment(row.expandtabs(), Style.parse(style)) for row in plain(text).split("\n"))
        self._console.print(Segments(x for row in rows for x in (*before, row, Segment.line())))

    def table(self, head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Print aligned columns. No cell is cut, so that an id can be copied."""
        cells = [head, *([one_line(cell) for cell in row] for row in rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            padded = (c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True))
            self.line("  ".join(padded).rstrip(), "bold" if row is head else "")

    def draft(self, owner: str, piece: str, style: str = "") -> None:
        """Add to the draft. Another owner, or another style, begins a new line."""
        piece = plain(piece.replace("\r", "")).replace("\t", "    ")
        if not self._draft or self._draft[-1][:2] != (owner, style):
            self._end_row()
            self._draft.append((owner, style, []))
        self._draft[-1][2].append(piece)
        self._console.print(Text(piece, style), end="")

    def keep(self) -> None:
        """Let the draft stand."""
        self._end_row()
        self._draft = []

    def erase(self, owner: str) -> bool:
        """Take an owner's text out of the draft. Returns False if it is out of reach."""
        draft, (width, height) = self._draft, self._console.size
        lines = "\n".join("".join(pieces) for *_, pieces in draft).split("\n")
        rows = sum(len(chop_cells(line, width)) or 1 for line in lines)
        if rows > height or all(part[0] != owner for part in draft):
            return False
        climb = [(ControlType.CURSOR_UP, 1), _ERASE_ROW] * (rows - 1)
        self._console.control(Control(ControlType.CARRIAGE_RETURN, _ERASE_ROW, *climb))
        self._draft = []
        for other, style, pieces in draft:
            if other != owner:
                self.draft(other, "".join(pieces), style)
        return True

    def erase_echo(self) -> None:
        """Take away the `^C` that a terminal echoes, where it has a row to itself."""
        if self.live and not self._draft:
            self._console.control(Control(ControlType.CARRIAGE_RETURN, _ERASE_ROW))

    def _end_row(self) -> None:
        if self._draft:
            self._console.print()
