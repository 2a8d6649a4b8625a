"""Run the examples, and check both what each prints and that the NPU computed it.

Each gets a virtual environment of its own on top of this one, since their packages conflict.
The one for speech needs the program espeak-ng, to make a recording.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
# Runs an example, and fails unless it ran on the NPU, in a few graphs that passed their check.
_CHECKED = """
import runpy, sys, qnn_ep
sys.argv = sys.argv[1:]
kept = runpy.run_path(sys.argv[0], run_name="__main__")
graphs = [p.variants for state in qnn_ep.state() for p in state.partitions if p.check == "passed"]
print(f"({sum(graphs)} graphs on the NPU)")
sys.exit(not 0 < sum(graphs) <= 5)
"""


class Example(NamedTuple):
    packages: str
    expected: str  # Part of the first line that it prints.
    argument: str = ""
    prepare: str = ""  # The command that writes `argument`.
    is_quick: bool = False


EXAMPLES = {
    "embeddings": Example("fastembed", "A kitten", is_quick=True),
    "image_classification": Example(
        "optimum-onnx scikit-image",
        "cat",
        "cat.png",
        "{python} -c \"from skimage import data, io; io.imsave('cat.png', data.chelsea())\"",
    ),
    "speech_to_text": Example(
        "optimum-onnx scipy soundfile",
        "How are you today",
        "speech.wav",
        "espeak-ng -s 130 -w speech.wav 'Good morning, how are you today?'",
    ),
    "chat": Example(
        "onnxruntime-genai onnx-ir torch transformers",
        "Paris",
        "smollm2",
        "{python} -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct "
        "-o smollm2 -p int4 -e cpu --extra_options hf_token=false",
    ),
}


def run(name: str, example: Example, folder: Path) -> bool:
    venv.create(folder, with_pip=True)
    paths = sysconfig.get_paths("venv", {"base": str(folder), "platbase": str(folder)})
    link = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    Path(paths["purelib"], "outer.pth").write_text(link)
    python = Path(paths["scripts"], "python")
    subprocess.run([python, "-m", "pip", "install", "-q", *example.packages.split()], check=True)
    if example.prepare:
        subprocess.run(
            shlex.split(example.prepare.format(python=shlex.quote(str(python)))),
            check=True,
            cwd=folder,
        )
    command = [python, "-c", _CHECKED, HERE / f"{name}.py", example.argument]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    lines = [line for line in done.stdout.splitlines() if "LIBNATIVE" not in line] or [""]
    is_right = done.returncode == 0 and example.expected in lines[0]
    print(*lines, f"{name}: {'passed' if is_right else 'FAILED'}", sep="\n", flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXAMPLES))
    parser.add_argument("--quick", action="store_true", help="only those that need no PyTorch")
    args = parser.parse_args()
    if unknown := set(args.names) - EXAMPLES.keys():
        parser.error(f"there is no example '{min(unknown)}'")
    results = []
    for name in args.names or [n for n, x in EXAMPLES.items() if x.is_quick or not args.quick]:
        with tempfile.TemporaryDirectory() as folder:
            results.append(run(name, EXAMPLES[name], Path(folder)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
