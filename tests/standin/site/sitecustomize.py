"""Points the CUDA runtime that is linked into CuPy's extension modules at the stand-in.

torch loads its runtime as a shared library, so preloading is enough for it. In CuPy the first bytes of each runtime
function are overwritten with a jump, in memory, as the module loads. The stand-in has no cuDNN, so torch is
told to use its own kernels.
"""

import ctypes
import mmap
import re
import subprocess
from importlib.machinery import ExtensionFileLoader

WITH_RUNTIME = {
    "cupy_backends.cuda.api.runtime",
    "cupy.cuda.cub",
    "cupy.cuda.jitify",
    "cupy.cuda.thrust",
    "cupy.random._generator_api",
}
RUNTIME_FUNCTION = re.compile(r"cuda[A-Z]\w+|__cuda(GetKernel|LaunchKernel|P\w+CallConfiguration)")
create_module = ExtensionFileLoader.create_module


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def jump(source, target):
    code = b"\x49\xbb" + target.to_bytes(8, "little") + b"\x41\xff\xe3"  # mov r11, target; jmp r11
    page = source - source % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(source + len(code) - page), access):
        raise OSError("the stand-in cannot make CuPy's code writable")
    ctypes.memmove(source, code, len(code))


def redirect(name, path):
    listing = subprocess.run(["nm", "--defined-only", path], capture_output=True, text=True, check=True, timeout=60)
    symbols = (line.split() for line in listing.stdout.splitlines())
    offsets = {symbol: int(offset, 16) for offset, kind, symbol in symbols if kind in "tT"}
    entry = "PyInit_" + name.rpartition(".")[2]
    base = address_of(ctypes.CDLL(path)[entry]) - offsets[entry]
    standin = ctypes.CDLL("libcuda.so.1")
    for symbol in filter(RUNTIME_FUNCTION.fullmatch, offsets):
        jump(base + offsets[symbol], address_of(getattr(standin, symbol, standin.standin_unsupported)))


def create_and_redirect(loader, spec):
    module = create_module(loader, spec)
    if spec.name in WITH_RUNTIME:
        redirect(spec.name, spec.origin)
    elif spec.name == "torch._C":
        module._set_cudnn_enabled(False)
    return module


ExtensionFileLoader.create_module = create_and_redirect
