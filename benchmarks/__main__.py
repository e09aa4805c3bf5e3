"""Run the benchmarks. A part that is run whole is written into docs/performance.md."""

import argparse
from collections.abc import Iterable, Iterator

from benchmarks import behaviour, chart, compare, page
from benchmarks.contenders import CONTENDERS, DBOS, PEERS, RESTATE, TURNLOG, Contender

BEHAVING = (TURNLOG, *PEERS, DBOS, RESTATE)

Sections = Iterator[tuple[str, str]]  # each a name on the page, and its text


def _contenders(options: argparse.Namespace, among: Iterable[Contender]) -> list[Contender]:
    return [each for each in among if not options.runtimes or each.name in options.runtimes]


def _chosen(options: argparse.Namespace, names: Iterable[str]) -> list[str]:
    known = list(names)
    if unknown := set(options.only or ()) - set(known):
        raise SystemExit(f"Unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    return [name for name in known if not options.only or name in options.only]


def _speed(options: argparse.Namespace, whole: bool) -> Sections:
    names, contenders = _chosen(options, compare.WORKLOADS), _contenders(options, CONTENDERS)
    standings, profiles = compare.measure(names, contenders, options.repeats, options.profile)
    if whole:
        page.CHART.write_text(chart.draw(standings), encoding="utf-8")
    versions = ", ".join(f"{peer.title} {peer.version}" for peer in PEERS if peer in contenders)
    yield (
        "speed",
        (
            f"{compare.tables(standings, contenders)} {page.machine()} Peers: {versions or 'none'}."
            f"{page.profiles(profiles)}"
        ),
    )


def _behaviour(options: argparse.Namespace, whole: bool) -> Sections:
    yield "behaviour", behaviour.tables(_contenders(options, BEHAVING))


def _races(options: argparse.Namespace, whole: bool) -> Sections:
    from benchmarks import races

    return races.measure(_chosen(options, races.NAMES), options.repeats)


def _wide(options: argparse.Namespace, whole: bool) -> Sections:
    # Only now, since a worker's peak of memory starts from the size of this process.
    from benchmarks.wide import tables

    yield "wide", tables.measure(_chosen(options, tables.NAMES), options.profile)


PARTS = {"speed": _speed, "behaviour": _behaviour, "races": _races, "wide": _wide}


def main() -> None:
    """Run the parts that the command line names, and print their tables."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, help="default: speed, then behaviour")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="workloads of the part")
    parser.add_argument(
        "--runtimes", nargs="+", choices=sorted({each.name for each in (*CONTENDERS, *BEHAVING)})
    )
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--profile", action="store_true", help="show turnlog's profiles too")
    options = parser.parse_args()
    whole = not (options.only or options.runtimes or options.profile)
    default = ["speed"] if options.only else ["speed", "behaviour"]
    for part in [options.part] if options.part else default:
        for section, text in PARTS[part](options, whole):
            print(text, end="\n\n", flush=True)
            if whole:
                page.write(section, text)


if __name__ == "__main__":
    main()
