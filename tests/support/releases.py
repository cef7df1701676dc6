"""Cases that the older supported vLLM cannot run on a CPU, with or without the plugin."""

import pytest

from moe_plugin.adapter import releases

NEWEST = releases.series() == releases.SUPPORTED[-1]
LACKING = {
    "ct_mxfp4": "vLLM 0.35 always repacks this format for Marlin",
    "relu2_no_mul": "vLLM 0.35 refuses experts with no gate on a CPU",
}


def skip_if_lacking(case):
    if not NEWEST and case in LACKING:
        pytest.skip(LACKING[case])
