"""Decorators that compile kernels with numba: without the GIL, without allocation, and cached on disk.

This is the only module that uses numba's private interfaces, so pyproject.toml caps numba's version.
The public `cache=True` is unsuitable. It initializes the whole compiler before it loads anything, which
adds 0.17 s to every start. It also stores an index apart from the code, so a failed or concurrent save
can leave the index pointing at other code, and a corrupt file fails every later run.

By default, numba also optimizes each helper and generates its machine code, for each literal argument, and
then again within each caller. Doing so only within the kernels shortens the first run by about a quarter.
"""

import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, compiler, serialize
from numba.core.caching import FunctionCache

from augctl.core.imports import SCIPY_IMPORT_LOCK, hide_module

# Replay depends on these values: "contract" permits fused multiply-adds, which round differently.
NUMBA_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False, "no_cfunc_wrapper": True}

CHECKSUM_BYTES = 32


@cache
def _hash_build_inputs() -> bytes:
    """Return a hash of this package's source files and of the versions of numba, llvmlite and NumPy."""
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__} {np.__version__}".encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


class _ChecksummedCacheFiles:
    """One file per compiled signature, which begins with a checksum of its code, name and build inputs.

    A stale, truncated or corrupt file fails the checksum, so the function is compiled and saved again.
    numba calls `load` and `save`.
    """

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix

    def _get_path(self, key: Any) -> Path:
        signature, processor, _ = key
        variant = f"{signature} {processor} {numba.config.BOUNDSCHECK} {numba.config.OPT}"
        return Path(f"{self._prefix}.{hashlib.sha256(variant.encode()).hexdigest()[:24]}.nbc")

    def _compute_checksum(self, path: Path, code: bytes) -> bytes:
        return hashlib.sha256(_hash_build_inputs() + path.name.encode() + code).digest()

    def load(self, key: Any) -> Any:
        path = self._get_path(key)
        with suppress(OSError):
            content = path.read_bytes()
            if content[:CHECKSUM_BYTES] == self._compute_checksum(path, content[CHECKSUM_BYTES:]):
                return pickle.loads(content[CHECKSUM_BYTES:])
        return None

    def save(self, key: Any, compile_result: Any) -> None:
        path, code = self._get_path(key), serialize.dumps(compile_result)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex[:12]}.tmp")
        try:
            temporary_path.write_bytes(self._compute_checksum(path, code) + code)
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedCacheFiles(Path(self.cache_path, self._impl.filename_base))

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The kernels do not call numba's runtime, so they load without initializing the compiler.
        if (overload := self._load_overload(signature, context)) is None:
            with SCIPY_IMPORT_LOCK, hide_module("scipy.linalg"):  # No kernel calls BLAS.
                context.refresh()
        return overload

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):  # A full cache disk must not fail the run.
            super().save_overload(signature, compile_result)


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """Optimize as numba does, but without building a pass manager for each mere declaration."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                pass_manager, pass_builder = self._codegen._function_pass_manager()
                pass_manager.run(function, pass_builder)


class _HelperLibrary(_KernelLibrary):
    """LLVM IR without machine code, which can only be linked into a kernel."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _HelperCompiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state = self.state
        state.library = _HelperLibrary(state.targetctx.codegen(), function.__qualname__)
        state.flags.no_compile = True
        # numba identifies a compiled function by its entry point, which must be a unique built-in method.
        result = super().compile_extra(function)._replace(entry_point=object().__sizeof__)
        state.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that is called from Python, and cache it on disk."""
    _hash_build_inputs()  # Hash at import time, so that a later edit is not mistaken for the imported code.
    dispatcher = numba.njit(nogil=True, pipeline_class=_KernelCompiler, **NUMBA_OPTIONS)(function)
    with suppress(RuntimeError):  # Without a writable cache directory, every run compiles again.
        dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def compile_helper[F: Callable[..., Any]](function: F, force_inline: bool = False) -> F:
    """Compile a function that only kernels can call. It must be in this package, which the cache hashes."""
    dispatcher = numba.njit(
        forceinline=force_inline, no_cpython_wrapper=True, pipeline_class=_HelperCompiler, **NUMBA_OPTIONS
    )(function)
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda types, keywords: get_call_template(
        tuple(map(numba.types.unliteral, types)), keywords
    )
    return cast(F, dispatcher)


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a helper that is inlined into each caller. For a large one with many callers, that is slow."""
    return compile_helper(function, force_inline=True)


@numba.extending.intrinsic  # type: ignore[untyped-decorator]
def prefetch_element(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` into the CPU cache. An out-of-range `index` is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        view = context.make_array(array)(context, builder, arguments[0])
        offset = context.cast(builder, arguments[1], index, numba.intp)
        stride = cgutils.unpack_tuple(builder, view.strides)[0]
        address = cgutils.pointer_add(builder, view.data, builder.mul(offset, stride), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        intrinsic = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        hints = (0, 3, 1)  # read access, all cache levels, data cache
        builder.call(intrinsic, [address, *map(cgutils.int32_t, hints)])
        return context.get_dummy_value()

    return numba.void(array, index), generate_code
