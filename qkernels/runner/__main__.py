"""The `qkernels` command's entry. Without the lab's packages it has only `doctor`."""

import sys


def main() -> None:
    try:
        from qkernels.runner.cli import app
    except ModuleNotFoundError as error:
        from qkernels.runner.doctor import findings, how_to_get

        if sys.argv[1:] == ["doctor"]:
            return print(findings(lab=False))
        print(
            f"error: this needs the lab's {error.name}. Run: {how_to_get('lab')}", file=sys.stderr
        )
        sys.exit(2)
    app()


if __name__ == "__main__":
    main()
