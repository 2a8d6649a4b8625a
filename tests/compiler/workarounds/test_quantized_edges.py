from support.faults import Fault, case, each_fault

FAULTS = [
    Fault("conversions_at_the_edge", case("matmul_uint16", "uint8"), steps=1),
]


@each_fault(FAULTS)
def test_the_workaround_is_needed_and_works(fault, tmp_path):
    fault.assert_needed(tmp_path)
