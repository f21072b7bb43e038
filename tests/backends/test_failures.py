from torchfix.backends.failures import classify

GAVE_UP = """WARNING: Retrying (Retry(total=0, connect=None, read=None)) after connection broken by 'OSError(22, 'Invalid parameter.')': /simple/numpy/
ERROR: Could not find a version that satisfies the requirement numpy<2 (from versions: none)
ERROR: No matching distribution found for numpy<2
"""


def test_a_connection_that_pip_gave_up_is_the_networks_fault_whatever_the_error(recipes):
    assert classify("pip", "exited with status 1", GAVE_UP, recipes).code == "network"
    recovered = GAVE_UP.replace("total=0", "total=2")
    assert classify("pip", "exited with status 1", recovered, recipes).code != "network"
