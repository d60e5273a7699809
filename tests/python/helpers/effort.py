"""CI has time for a sample of some cross products. SHARDWISE_THOROUGH=1 runs far more."""

import os

THOROUGH = os.environ.get("SHARDWISE_THOROUGH") == "1"
