from .health import status as status
from .model_step import compile_model as compile_model
from .strategy import connect as connect
