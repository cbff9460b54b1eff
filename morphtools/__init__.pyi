from . import cloud as cloud
from . import extend as extend
from . import tpu_util as tpu_util
from .channels.structure import Structure as Structure
from .errors import BudgetError as BudgetError
from .errors import MorphtoolsError as MorphtoolsError
from .errors import RebuildError as RebuildError
from .inspection.check import check as check
from .inspection.explain import explain as explain
from .inspection.profile import profile as profile
from .io.load import load as load
from .keras_compat.gates import Gate as Gate
from .keras_compat.gates import gate as gate
from .pruning.callback import callback as callback
from .pruning.prune import prune as prune
from .pruning.pruner import Pruner as Pruner
from .regularizer.regularizer import Regularizer as Regularizer
from .report.result import Result as Result
from .shrinking.shrink import shrink as shrink
from .surgery.gate_edits import add_gates as add_gates
from .trainer.restore import restore as restore

__version__: str
