"""Runs one page's Python in order, and says which blocks have run.

Usage: run_page.py PAGE [MIB], where MIB is the size of the simulated GPU.
"""

import dataclasses
import gc
import sys
from pathlib import Path

from tests.manual.pages import programs_of
from tests.offload.quantised import import_bitsandbytes
from tests.support import MIB, simcuda


def prepare_libraries(code):
    """Gives the simulator its stand-ins for kernels that it cannot run."""
    if "BitsAndBytesConfig" in code:
        import_bitsandbytes()
    if simcuda and "from trl " in code:
        import trl.kernels.chunked_logprob

        trl.kernels.chunked_logprob._TRITON_AVAILABLE = False


def start_a_new_program():
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
    gc.collect()


def run(page):
    names = {"__name__": "__main__"}
    for block in programs_of(page):
        prepare_libraries(block.code)
        if "import transformer_engine" in block.code:  # so a reader may copy this block alone
            names = {"__name__": "__main__"}
            start_a_new_program()
        exec(compile("\n" * (block.line - 1) + block.code, page, "exec"), names)
        print(f"\nran line {block.line}")


if __name__ == "__main__":
    if len(sys.argv) > 2:
        small = {"memory_bytes": int(sys.argv[2]) * MIB}
        simcuda.configure(dataclasses.replace(simcuda.PROFILES["h100"], **small))
    run(Path(sys.argv[1]))
