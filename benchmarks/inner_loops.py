"""The innermost loop of the matrix products, compiled for processors that are not here, and judged by llvm-mca.

    python benchmarks/inner_loops.py [PROCESSOR ...]

Its cycles are LLVM's model of each core, with every operand in the first-level cache. It needs llvm-mca 19 or later.
"""

import os
import re
import subprocess
import sys
import tempfile

_AVX2 = "+avx,+avx2,+fma"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512vl,+avx512vnni"
FEATURES = {
    "neoverse-n1": "+neon",
    "neoverse-v2": "+neon",
    "apple-m1": "+neon",
    "skylake": _AVX2,
    "alderlake": f"{_AVX2},+avxvnni",
    "znver3": _AVX2,
    "znver5": _AVX512,
}
_PRODUCT = re.compile(r"^\s+(fmla|vfmadd|vpmaddwd|vpdpwssd|\{vex\}\s+vpdpwssd)", re.MULTILINE)
_STACK = re.compile(r"\[sp\b|\(%rsp")


def report(processor: str) -> None:
    """In a process of its own, as the kernels take their vectors from the features that Numba starts with."""
    from llvmlite import binding

    from plainnet.kernels.products import multiply
    from plainnet.kernels.target import INT16_PRODUCT, VECTORS

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = f"{'aarch64' if 'neon' in FEATURES[processor] else 'x86_64'}-unknown-linux-gnu"
    machine = binding.Target.from_triple(triple).create_target_machine(processor, FEATURES[processor], opt=3)
    for quantised in (False, True) if INT16_PRODUCT else (False,):
        for transposed in (False, True):
            module = binding.parse_assembly(multiply(quantised, transposed, VECTORS).code.inspect_llvm())
            module.triple = triple
            module.data_layout = str(machine.target_data)
            blocks = re.findall(
                r"^(\.LBB\w+):\n((?:\t.*\n)*?\t\S+\t(?:\w+, )?\1\n)", machine.emit_assembly(module), re.M
            )
            loop = max((body for _, body in blocks), key=lambda body: len(_PRODUCT.findall(body)))
            loop = re.sub(r"^\s*(#|//).*\n", "", loop, flags=re.MULTILINE)
            command = ["llvm-mca", f"-mtriple={triple}", f"-mcpu={processor}", "-iterations=100"]
            judged = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
            cycles = int(re.search(r"Total Cycles:\s+(\d+)", judged)[1]) / 100
            products = len(_PRODUCT.findall(loop))
            kind = f"{'int16' if quantised else 'float32'}, {'filter gradient' if transposed else 'forward'}"
            cells = processor, kind, products, loop.count("\n"), len(_STACK.findall(loop)), f"{products / cycles:.2f}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    print(
        "| Processor | Loop | Products | Instructions | Spills | Products a cycle |\n" + "| --- " * 6 + "|", flush=True
    )
    for processor in sys.argv[1:] or FEATURES:
        is_arm = "neon" in FEATURES[processor]
        with tempfile.TemporaryDirectory() as cache:
            target = {"NUMBA_CPU_NAME": "generic" if is_arm else processor, "NUMBA_CPU_FEATURES": FEATURES[processor]}
            script = f"import inner_loops; inner_loops.report({processor!r})"
            environment = os.environ | target | {"NUMBA_CACHE_DIR": cache, "PYTHONPATH": sys.path[0]}
            subprocess.run([sys.executable, "-c", script], env=environment, check=True)


if __name__ == "__main__":
    main()
