"""The builder: programs written as Python functions, and statements written by hand.

Users hold handles, never IR nodes. A handle has Python's operators and the language's types, and
its `node` is the IR. These are the handles' public names.
"""

from tcsched.frontend.builder.buffers import BufferHandle
from tcsched.frontend.builder.expressions import VarHandle
from tcsched.frontend.builder.statements import BlockHandle, ForHandle, StoreHandle

Var, Buffer = VarHandle, BufferHandle
Block, For, Store = BlockHandle, ForHandle, StoreHandle
