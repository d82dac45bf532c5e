# The public names. Type checkers read this file, and so does __init__.py.

from tcsched import mapping_options as mapping_options
from tcsched import math as math
from tcsched import ops as ops
from tcsched import testing as testing
from tcsched.compat import GlobalDebugInit as GlobalDebugInit
from tcsched.compat import Options as Options
from tcsched.compat import autotuner_default_options as autotuner_default_options
from tcsched.compat import small_size_autotuner_options as small_size_autotuner_options
from tcsched.driver.evaluator import SimpleIREvaluator as SimpleIREvaluator
from tcsched.driver.kernel import Kernel as Kernel
from tcsched.driver.kernel import build as build
from tcsched.driver.tuning import autotune as autotune
from tcsched.errors import ArgumentError as ArgumentError
from tcsched.errors import BackendError as BackendError
from tcsched.errors import Error as Error
from tcsched.errors import ScheduleError as ScheduleError
from tcsched.errors import SourceError as SourceError
from tcsched.expr.reducers import Max as Max
from tcsched.expr.reducers import Min as Min
from tcsched.expr.reducers import Product as Product
from tcsched.expr.reducers import Sum as Sum
from tcsched.frontend.builder import Block as Block
from tcsched.frontend.builder import Buffer as Buffer
from tcsched.frontend.builder import For as For
from tcsched.frontend.builder import Store as Store
from tcsched.frontend.builder import Var as Var
from tcsched.frontend.builder.compute import Compute as Compute
from tcsched.frontend.builder.compute import Reduce as Reduce
from tcsched.frontend.builder.functions import cast as cast
from tcsched.frontend.builder.functions import equal as equal
from tcsched.frontend.builder.functions import maximum as maximum
from tcsched.frontend.builder.functions import minimum as minimum
from tcsched.frontend.builder.functions import not_equal as not_equal
from tcsched.frontend.builder.functions import where as where
from tcsched.loopnest.inspection import flatten_indexes as flatten_indexes
from tcsched.loopnest.inspection import infer_bounds as infer_bounds
from tcsched.loopnest.nest import LoopNest as LoopNest
from tcsched.loopnest.schedule import Schedule as Schedule
from tcsched.op import Op as Op
from tcsched.op import define as define
from tcsched.ops.einsum import einsum as einsum
from tcsched.tune.db.database import Database as Database

__version__: str
