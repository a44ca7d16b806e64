import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory first, where a stray file could stand in for any library.
    _home = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
    if not sys.flags.safe_path and sys.path[0] == os.getcwd() != _home:  # noqa: PTH109
        del sys.path[0]
    from fast_trainer.cli._main import main

    raise SystemExit(main())
