import atexit
import gc
import os
import sys


def main() -> None:
    atexit.register(gc.freeze)  # A last search for cycles would only delay the end.
    try:
        from trtsmith import cli
    except ImportError as error:
        sys.exit(_without_the_command_line(error))
    cli.main()


def _without_the_command_line(error: ImportError) -> int:
    """`doctor` is needed most when packages are broken, even those that parse its options."""
    if sys.argv[1:2] != ["doctor"]:
        print(f"error: {error}. Run `trtsmith doctor` to see what is broken.", file=sys.stderr)
        return 3
    from trtsmith import doctor
    from trtsmith.core.records import to_json

    found = doctor()
    print(to_json(found) if "--json" in sys.argv else "\n".join(found.lines()))
    return 3


if __name__ == "__main__":
    if sys.path[0] == os.getcwd():  # `python -m` put it there.
        del sys.path[0]
    main()
