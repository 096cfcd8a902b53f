"""Arguments of the `inductor-ext` command. Nothing here imports torch, so `--help` answers at once."""

from __future__ import annotations

import argparse
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inductor_ext import __version__
from inductor_ext.errors import InductorExtError
from inductor_ext.flags import ENV_PREFIX, FLAGS, FlagError, resolve

USAGE_ERROR = 2


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()  # the script may change folder


def _flags_help() -> str:
    lines = ["flags, read from the environment:"]
    for name, flag in FLAGS.items():
        lines.append(f"  {ENV_PREFIX}{name.upper()} (default: {flag.default or 'unset'})")
        lines += textwrap.wrap(flag.metadata["doc"], 79, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def _add_command(commands: Any, name: str, purpose: str, script: str = "script.py | -m module") -> Any:
    usage = f"%(prog)s [options] ({script}) [args ...]"
    command = commands.add_parser(name, help=purpose, description=purpose, usage=usage, allow_abbrev=False)
    command.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    command.add_argument("script", nargs=argparse.REMAINDER, help="the script; all that follows it is passed to it")
    return command


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print only JSON; the script's own output goes to standard error")
    add("--html", type=_path, metavar="FILE", help="write the report as one page, with pictures")


def _add_dump_options(parser: argparse.ArgumentParser) -> None:
    _add_report_options(parser)
    add = parser.add_argument
    add("--out", type=_path, metavar="DIR", help="write the FX graphs, before and after, and the Triton source")
    add("--steps", type=_positive, metavar="N", help="stop after N optimizer steps, or N calls if there is none")
    how = parser.add_mutually_exclusive_group().add_argument
    mode: dict[str, Any] = {"dest": "mode", "action": "store_const", "default": "auto"}
    how("--match-only", **mode, const="match", help="find the sites but run them unfused (the default without a GPU)")
    how("--cpu", **mode, const="fuse", help="without a GPU, run the sites as this machine does, and assume no card")
    how("--interpret", action="store_true", help="run the kernels and the guard in Triton's CPU interpreter (slow)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="inductor-ext",
        description="Fused, checked attention for torch.compile.",
        epilog=_flags_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    purpose = "run an unedited script, or a launcher such as torchrun, with every torch.compile sent to this backend"
    _add_command(commands, "run", purpose, "script.py | -m module | program")
    for name, purpose in (
        ("dump", "run an unedited script and show its attention sites"),
        ("check", "like dump, but fail if a site is rejected or declined, or none is found"),
    ):
        _add_dump_options(_add_command(commands, name, purpose))
    bench = _add_command(commands, "bench", "measure a script's step and each of its sites against stock Inductor")
    _add_report_options(bench)
    bench.add_argument(
        "--steps", type=_positive, default=5, metavar="N", help="steps to time on each side (default: 5)"
    )
    commands.add_parser("doctor", help="show versions, the card and its kernels, and try two small sites")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        resolve(None)  # a bad variable is reported now, not after the script has loaded its data
        if args.command == "doctor":
            from inductor_ext.cli.doctor import doctor

            return doctor()
        if args.command == "run":
            from inductor_ext.cli.run import run

            return run(args.script, args.is_module)
        if args.command == "bench":
            from inductor_ext.cli.bench.command import bench

            return bench(args)
        from inductor_ext.cli.dump import dump

        return dump(args)
    except (InductorExtError, FlagError) as error:
        print(f"inductor-ext: {error}", file=sys.stderr)
        return USAGE_ERROR
