from pathlib import Path

import pytest
from support import check, check_declined, normal, single

from qnn_ep import OptionError, QnnWarning
from qnn_ep.options import parse_options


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
