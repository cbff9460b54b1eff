"""`morphtools.tpu_util` under MorphNet's name. It is the very module, so `var_store` is shared."""

import sys

from morphtools import tpu_util

sys.modules[__name__] = tpu_util
