from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from support import check, check_declined, normal, single

import qnn_ep
from qnn_ep import OptionError, QnnWarning
from qnn_ep.api import provider_of
from qnn_ep.options import OpPackage, Options, Trait, options_as_text, parse_options
from qnn_ep.provider.watch import watching


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("backend_type", " HTP ", "htp"),
        ("soc_model", "sm8650", 57),
        ("soc_model", 69, 69),
        ("soc_model", "Snapdragon 8 Gen 3", 57),
        ("soc_model", "8gen3", 57),
        ("soc_model", "Qualcomm® Snapdragon™ 8+ Gen 1 Mobile Platform", 42),
        ("soc_model", "8 Gen 1", 36),
        ("soc_model", "Snapdragon(R) X Elite", 60),
        ("soc_model", "SM8650-AB", 57),
        ("soc_model", "qcs6490", 93),
        ("htp_arch", "v75", 75),
        ("offload_graph_io_quantization", True, True),
        ("offload_graph_io_quantization", "false", False),
        ("offload_graph_io_quantization", 0, False),
        ("vtcm_mb", " 8", 8),
        ("saver_dir", "~/é d", Path.home() / "é d"),
        ("saver_dir", Path("a b"), Path("a b")),
        ("saver_dir", False, None),
        ("cache_dir", "None", None),
        ("cpu_nodes", "Conv, a/b ,", ("Conv", "a/b")),
    ],
)
def test_values_as_people_write_them(key, text, value):
    assert getattr(parse_options({key: text}), key) == value


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"backend_typ": "htp"}, "unknown option 'backend_typ'; did you mean 'backend_type'"),
        ({"backend_type": "hpt"}, "'hpt' for option 'backend_type'.*did you mean 'htp'"),
        ({"soc_model": "SM8651"}, "did you mean 'SM8650'"),
        ({"soc_model": "Snapdragon 8 Gen3x"}, "did you mean 'Snapdragon 8 Gen 3'"),
        ({"soc_model": "57,69"}, "one SoC"),
        ({"cache_dir": True}, "expected a path"),
        ({"backend_type": "NPU"}, r"^(?!.*did you mean).*'NPU'"),
        ({"htp_arch": "74"}, "htp_arch"),
        ({"vtcm_mb": "-1"}, "vtcm_mb"),
        ({"vtcm_mb": "99999999999"}, "vtcm_mb"),
        ({"offload_graph_io_quantization": "2"}, "0 or 1"),
        ({"htp_graph_finalization_optimization_mode": "4"}, "0, 1, 2, 3"),
        ({"qnn_context_priority": "hihg"}, "did you mean 'high'"),
        ({"backend_type": "htp", "backend_path": "x.so"}, "not both"),
    ],
)
def test_a_bad_option_is_named_with_the_nearest_right_one(given, message):
    with pytest.raises(OptionError, match=message):
        parse_options(given)


def test_qualcomms_other_options_give_one_warning():
    with pytest.warns(QnnWarning, match="genie_log_level.*Genie is not used.*htp_bf16") as caught:
        parse_options({"htp_bf16_enable": "1", "genie_log_level": "1"})
    assert len(caught) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"soc_model": "SM8650"},
        {"soc_model": 57, "htp_arch": 75},
        {"vtcm_mb": 4},
        {"htp_graph_finalization_optimization_mode": 3},
        {"qnn_context_priority": "low"},
        {"qnn_context_priority": "high"},
        {"enable_htp_fp16_clamp_overflow": 1, "soc_model": "8 Elite"},
        {"extended_udma": 1, "soc_model": "8 Elite Gen 5"},
        {"enable_htp_graph_splitting": 1, "htp_graph_splitting_num_prepare_threads": 2},
        {"enable_htp_prepare_only": 1},
        {"enable_htp_spill_fill_buffer": 1, "htp_reused_io_limit_mb": 8},
    ],
    ids=str,
)
def test_htp_takes_the_option(options):
    check(single("Conv", normal(1, 3, 8, 8), normal(4, 3, 3, 3)), **options)


def test_a_soc_that_the_backend_does_not_know_is_an_error():
    with pytest.raises(OptionError, match="soc_model=999"):
        check(single("Relu", normal(4)), soc_model=999)


@pytest.mark.parametrize(
    ("entry", "hint"), [("tanh", "did you mean 'Tanh'"), ("Abs;Tanh", "with commas")]
)
def test_a_node_that_is_not_there_is_a_warning(entry, hint):
    with pytest.warns(QnnWarning, match=f"'{entry}' in cpu_nodes matches no .*{hint}"):
        check(single("Tanh", normal(2, 8)), cpu_nodes=entry)


def test_a_set_is_a_list():
    check_declined(single("Tanh", normal(2, 8)), "cpu_nodes", cpu_nodes={"Tanh"})


ODD_NAMES = ("a,b", "c;d", " e f ", "None", "['g']", "it's", "[0]")
VALUES = [
    ("cpu_nodes", list(ODD_NAMES), ODD_NAMES),
    *(("cpu_nodes", [name], (name,)) for name in ODD_NAMES),
    ("cpu_nodes", ("Conv",), ("Conv",)),
    ("cpu_nodes", {"Conv", "Abs"}, ("Abs", "Conv")),
    ("cpu_nodes", set(), ()),
    ("cpu_nodes", None, ()),
    ("shape_buckets", [1], (("", (1,)),)),
    ("shape_buckets", {128, 64}, (("", (64, 128)),)),
    ("shape_buckets", ["batch=8", "t=64", 128], (("batch", (8,)), ("t", (64, 128)))),
    ("shape_buckets", {"a,b": 8, "": [64, 128]}, (("a,b", (8,)), ("", (64, 128)))),
    ("shape_buckets", False, None),
    ("precompile_shapes", {"x;0": (1, 8)}, ({"x;0": (1, 8)},)),
    ("precompile_shapes", [{"n": 1}, {"n": 2}], ({"n": (1,)}, {"n": (2,)})),
    ("precompile_shapes", ["n=1,m=2", "n=3"], ({"n": (1,), "m": (2,)}, {"n": (3,)})),
    ("op_packages", ["Op:a,b.so:Entry"], (OpPackage("Op", "a,b.so", "Entry"),)),
    (
        "op_packages",
        [("Op", "a:b.so", "Entry", "CPU")],
        (OpPackage("Op", "a:b.so", "Entry", "CPU"),),
    ),
    ("fuse_activations", False, False),
]


@pytest.mark.parametrize(("key", "given", "value"), VALUES)
def test_a_python_value_means_the_same_on_every_way_in(key, given, value):
    options = parse_options({key: given})
    assert options == replace(Options(), **{key: value})
    assert parse_options({key: str(given)}) == options  # As ONNX Runtime hands it over.
    assert parse_options(options_as_text({key: given})) == options
    assert parse_options(options.as_text()) == options


@pytest.mark.parametrize("name", ["None", "true", " a ", "a,b"])
def test_a_path_object_is_taken_as_it_is(name):
    options = parse_options({"cache_dir": Path(name)})
    assert options.cache_dir == Path(name)
    assert parse_options(options.as_text()) == options


@pytest.mark.parametrize("make", [iter, np.array, frozenset, lambda x: dict.fromkeys(x).keys()])
def test_a_collection_whose_text_is_no_list_is_taken_only_as_itself(make):
    assert parse_options({"cpu_nodes": make(["a", "b"])}).cpu_nodes == ("a", "b")
    with pytest.raises(OptionError, match=r"cpu_nodes.*how Python prints an object"):
        parse_options({"cpu_nodes": str(make(["a", "b"]))})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cpu_nodes": [["a"], ["b"]]}, "a flat list"),
        ({"cpu_nodes": {"a": 1}}, "a flat list"),
        ({"cache_dir": ["a", "b"]}, "one value"),
        ({"shape_buckets": [(1, 64), (2, 128)]}, "whose sizes"),
        ({"precompile_shapes": [(1, 8)]}, "list of dicts"),
        ({"precompile_shapes": {"x": {1, 8}}}, "list of dicts"),
        ({"precompile_shapes": "n=1,n=2"}, "one name twice"),
    ],
)
def test_an_ambiguous_list_is_an_error(given, message):
    with pytest.raises(OptionError, match=message):
        parse_options(given)


def test_a_name_with_a_comma_reaches_the_provider_through_onnx_runtime():
    proto = single("Tanh", normal(2, 8)).proto()
    proto.graph.node[0].name = "a, b"
    model = proto.SerializeToString()
    assert not provider_of(qnn_ep.session(model, cpu_nodes=["a, b"])).plans[0].partitions
    providers = [(qnn_ep.get_ep_name(), {"cpu_nodes": ["a, b"]})]
    with watching() as watch:
        ort.InferenceSession(model, providers=providers)
    assert watch.sessions[0].options.cpu_nodes == ("a, b",)


def test_parsed_options_open_a_session_without_a_second_warning():
    with pytest.warns(QnnWarning, match="genie_log_level"):
        options = parse_options({"genie_log_level": 1, "debug": 1, "vtcm_mb": 4})
    changed = replace(options.without(Trait.OBSERVES), shape_buckets=None)
    assert changed.as_text() == {"vtcm_mb": "4", "shape_buckets": "off"}
    session = qnn_ep.session(single("Tanh", normal(2, 8)).bytes(), **changed.as_text())
    assert provider_of(session).options == changed
