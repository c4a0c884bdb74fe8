"""The CPU's kernels as another instruction set has them: python -m tests.ops.elsewhere (run|compile) FEATURES ...

Registers are sized as the kernels are imported, so each takes a process. `run` has this machine emulate them.
"""

import ctypes
import mmap
import sys
from unittest import mock

import numba
import numpy as np
from llvmlite import binding
from numba.core import codegen

with mock.patch.object(codegen, "get_host_cpu_features", lambda: sys.argv[2]):
    from jaxseg.ops.fused import vectors


def fenced(array, at_end):
    """A copy that touches an unreadable page, so that a step outside it kills the process."""
    size = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy, memory.ctypes.data + start


def run(dtype, count):
    """Each buffer is fenced, and results and scratch start as NaN, so that a read of what was never written shows."""
    import jax

    from jaxseg.ops.fused import ffi
    from tests.ops import test_fused

    def call(kernels, kernel, dtype, parts, buffers, **_):
        compiled = ffi._target(kernel, np.float32 if dtype == np.float32 else np.uint16, 63)[1]
        results = [buffer for buffer in buffers if isinstance(buffer, jax.ShapeDtypeStruct)]

        def on_host(*operands):
            for at_end in (False, True):
                blanks = (np.full(result.shape, np.nan, result.dtype) for result in results)
                arrays, addresses = zip(*(fenced(np.asarray(a), at_end) for a in (*operands, *blanks)), strict=True)
                table = np.array(addresses, np.int64)
                for part in range(parts):
                    compiled.ctypes(table.ctypes.data, part)
            return [array.copy() for array in arrays[len(operands) :]]

        return jax.pure_callback(on_host, results, *buffers[: -len(results)])

    ffi.call = call
    jax.config.update("jax_disable_most_optimizations", True)
    for seed in range(100, 100 + int(count)):
        errors = test_fused.errors(seed, dtype)
        assert np.max(errors) < test_fused.TOLERANCES[dtype], (seed, errors)
    print(count, "agree")


def compile_tiles(triple, cpu):
    """Print the assembly of the tile's two loops, in both types. Numba makes the IR, and LLVM lowers it for `cpu`."""
    from jaxseg.ops.fused import tiles

    # This machine's own code generator would abort on an instruction that it lacks.
    codegen.RuntimeLinker.resolve = codegen.JITCPUCodegen._add_module = lambda *_: None
    codegen.JITCPUCodegen.set_env = codegen.JITCodeLibrary._finalize_specific = lambda *_: None
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=sys.argv[2], opt=3)
    integer, floats, table = numba.int64, *map(numba.types.CPointer, (numba.float32, numba.int32))
    for item in (floats, numba.types.CPointer(numba.uint16)):
        for function, signature in (
            (
                tiles.multiply,
                (
                    floats,
                    table,
                    integer,
                    floats,
                    floats,
                    integer,
                    integer,
                    numba.types.UniTuple(numba.types.Tuple([item, integer]), 2),
                ),
            ),
            (tiles.correlate, (item, table, integer, item, integer, integer, floats)),
        ):
            compiled = numba.njit(signature, no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
            module = binding.parse_assembly(compiled.inspect_llvm(signature))
            module.triple, module.data_layout = triple, str(machine.target_data)
            builder = binding.create_pass_builder(machine, binding.PipelineTuningOptions(3))
            builder.getModulePassManager().run(module, builder)
            print(machine.emit_assembly(module), "\f")


if __name__ == "__main__":
    assert sys.argv[2].split(",") == vectors.FEATURES
    {"run": run, "compile": compile_tiles}[sys.argv[1]](*sys.argv[3:])
