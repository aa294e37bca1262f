"""The process behind `specplan` and `python -m specplan`."""

import gc
import os


def run() -> None:
    """Most of a plan's time is start-up, so spare that the collector and pydantic's search for plugins."""
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.set_threshold(200_000)
    from specplan.cli.app import main

    try:
        main()
    finally:
        gc.freeze()  # the process is about to end


if __name__ == "__main__":
    run()
