"""`quantize`: from a float model and samples to a QDQ file, and what was found on the way."""

from __future__ import annotations

import itertools
import math
import shutil
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from qnn_ep._util import progress
from qnn_ep._util.files import check_writable, refuse_overwriting
from qnn_ep._util.scratch import scratch_folder
from qnn_ep._util.text import count
from qnn_ep.backend.discovery import find_backend
from qnn_ep.backend.library import load_library
from qnn_ep.errors import InputError, QnnWarning
from qnn_ep.ir import chips
from qnn_ep.options import Options
from qnn_ep.tools.measure.runners import chip_for
from qnn_ep.tools.measure.subject import Subject
from qnn_ep.tools.model.editing import with_constants
from qnn_ep.tools.model.files import FilePath, files_read, output_file
from qnn_ep.tools.model.inputs import read_outline
from qnn_ep.tools.model.samples import SampleSource, read_samples, sample_files
from qnn_ep.tools.quantize.branches import Hoisted, hoisted, with_inner_layers, without_choices
from qnn_ep.tools.quantize.choice import Chooser, Precisions, uniform
from qnn_ep.tools.quantize.judge import Judge, Score
from qnn_ep.tools.quantize.masks import mask_inputs, soften_masks
from qnn_ep.tools.quantize.network import Network, assembled
from qnn_ep.tools.quantize.noises import measure_noises
from qnn_ep.tools.quantize.prepare import prepared, require_float32, runs
from qnn_ep.tools.quantize.qdq import QdqWriter
from qnn_ep.tools.quantize.result import Quantization, describe, write_report
from qnn_ep.tools.quantize.roles import assign_roles
from qnn_ep.tools.quantize.search import Candidate, RecipeSearch
from qnn_ep.tools.quantize.statistics import activation_ranges, input_channels
from qnn_ep.tools.quantize.weights import smoothed

DEFAULT_FLOOR_DB = 25.0


def quantize(
    model: FilePath,
    inputs: SampleSource,
    out: FilePath,
    *,
    min_sqnr: float | None = None,
    score: Score | None = None,
    min_score: float | None = None,
    report: FilePath | None = None,
    **options: object,
) -> Quantization:
    """Write the fastest QDQ form of `model` that keeps `min_sqnr` dB on the NPU, by default 25.

    `inputs` is a folder of .npz files, or an iterable of dicts. `score(expected, actual)` judges
    one sample's outputs in place of SQNR, and its mean must reach `min_score`. If no form does, or
    float is faster, this warns and writes no model. The other keywords are provider options.
    """
    if (score is None) != (min_score is None) or (score and min_sqnr is not None):
        raise InputError("give score and min_score together, and then no min_sqnr")
    floor = next(x for x in (min_score, min_sqnr, DEFAULT_FLOOR_DB) if x is not None)
    result = quantize_file(model, inputs, out, floor, score, report, options)
    if not result.ok:
        warnings.warn(result.verdict, QnnWarning, stacklevel=2)
    return result


def quantize_file(
    model: FilePath,
    inputs: SampleSource,
    out: FilePath,
    floor: float,
    score: Score | None,
    report: FilePath | None,
    options: Mapping[str, object],
) -> Quantization:
    if not math.isfinite(floor):
        raise InputError(f"the floor must be a finite number, not {floor}")
    subject, target = Subject(model, options=options), Path(out).expanduser()
    assert isinstance(subject.source, Path)
    page = None if report is None else Path(report).expanduser()
    chip = _chip(subject.options)
    specs = read_outline(subject.source)[0]
    require_float32(subject.graph, subject.source)
    written = [target, *filter(None, [page])]
    if page and page.resolve() == target.resolve():
        raise InputError(f"the model and the report cannot both be '{target}'")
    data = target.with_name(f"{target.name}.data")
    refuse_overwriting([*written, data], lambda: [*files_read(model), *sample_files(inputs)])
    for path in written:
        check_writable(path)

    with scratch_folder() as scratch:
        numbers = itertools.count()
        with progress.step("Reading the samples"):
            given = read_samples(inputs, specs, scratch)
            roles = assign_roles(given, mask_inputs(subject.graph))
        with progress.step("Preparing the model"):
            graph = prepared(subject.source, scratch)
            found = hoisted(graph, roles.samples.picked(roles.calibration))
            flat = without_choices(found)
            judge = Judge(chip, subject.options, subject.source, flat, roles, score)
        with progress.step(f"Calibrating on {count(len(found.samples), 'sample')}"):
            writer = _calibrated(found, assembled(flat, judge.criterion.mixed))
        with progress.step("Measuring each tensor's sensitivity"):
            noises = measure_noises(
                writer.graph, writer.network, writer.ranges, writer.inputs, found.samples,
                judge.criterion.against,
            )  # fmt: skip

        def write(plan: Precisions) -> Sequence[Path]:
            (own := scratch / str(next(numbers))).mkdir()
            return writer.write(plan, own / target.name)

        search, is_cautious = RecipeSearch(judge, floor, write), judge.has_few_numbers
        with progress.step(f"Judging on {count(len(roles.samples), 'sample')}"):
            original = Candidate(
                "float", [x for x in dict.fromkeys(files_read(model)) if x.is_file()]
            )
            search.try_out(search.add(original))
            judge.find_hardest(write(uniform(writer.network, noises, 8))[0])
            for bits in (16,) if is_cautious else (8, 16):
                search.try_out(search.propose(f"a{bits}w8", uniform(writer.network, noises, bits)))
            search.refine(Chooser(writer.network, noises, chip, 8 if is_cautious else 4), noises)
        result = describe(subject.name, search, noises, found, target, page)
        if result.chosen:
            best = next(each for each in search.candidates if each.name == result.chosen.name)
            for file in reversed(best.files):  # The model last, so that it names no missing file.
                with output_file(target.with_name(file.name), original.files) as partial:
                    shutil.copyfile(file, partial)
    if page:
        write_report(result, page)
    return result


def _chip(given: Options) -> chips.Chip:
    if given.backend_type not in (None, "htp"):
        raise InputError("quantize judges on HTP; leave backend_type unset")
    if load_library(find_backend(given.backend_path or "htp")).is_on_device:
        raise InputError("quantize needs the estimates of Qualcomm's emulator; run it on x86-64")
    return chip_for(given)


def _calibrated(found: Hoisted, apart: Collection[str]) -> QdqWriter:
    graph, samples, branches = found
    held = soften_masks(graph, samples)
    network = Network(graph, next(runs(graph, list(graph.producers), samples)), apart)
    if not network.layers:
        places = (
            f"; the subgraphs of {x.op} '{x.label}' stay in float" for x in with_inner_layers(graph)
        )
        raise InputError(
            f"the model has no float32 layer that could be quantized{next(places, '')}"
        )
    changes = smoothed(graph, network, input_channels(graph, network, samples))
    graph = with_constants(graph, changes, "smoothed")
    ranges = activation_ranges(graph, network, samples, held)
    return QdqWriter(graph, network, ranges, input_channels(graph, network, samples), branches)
