"""The disk cache when things go wrong. Each fault meets a child of one warm process."""

import pytest

from tests.runtime.cpu.modules import run_script

START = """
        import errno, pwd, random, resource, shutil, numpy as np, tcsched as tc
        from tcsched.driver import cache as entries
        from tcsched.runtime import cache
        from tcsched.runtime.cpu import jit
        from tcsched.driver.kernel import compilation_of
        from tests.runtime.cpu.modules import *

        entries.is_unedited = lambda: True  # one may edit meanwhile
        root = Path(os.environ["TCSCHED_CACHE_DIR"])

        def is_stored(c):
            op = tc.define(f"def f(float(N) X) -> (Y) {{ Y(i) = X(i) + {c} }}")
            assert op([0, 1]).tolist() == [c, c + 1]
            return compilation_of(op.compile((2,))).was_stored

        def after(fault):
            def job():
                fault()
                print(is_stored(1), is_stored(1), end=" ")
            print(in_child(job))

        is_stored(0)
        shutil.rmtree(root)
"""


@pytest.fixture
def lines(tmp_path):
    return lambda script: run_script(START + script, TCSCHED_CACHE_DIR=str(tmp_path)).splitlines()


def test_writes_that_are_cut_short(lines):
    script = """
        def killed_at(number):  # the system kills a process halfway through that write
            writes, write = iter(range(9)), cache.write
            def dying(name, content):
                if next(writes) == number:
                    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, -1))
                write(name, content)
            cache.write = dying
        for number in range(3):
            assert in_child(lambda: (killed_at(number), is_stored(1))) == -signal.SIGXFSZ
            assert [path.suffix for path in cache.files()].count(".part") == 1
            after(lambda: None)
            shutil.rmtree(root)

        after(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40, -1)))
        print(cache.files())
        def full(*_, **__):
            raise OSError(errno.ENOSPC, "full")
        for call in "mkdir", "open", "replace":
            shutil.rmtree(root, ignore_errors=True)
            after(lambda: setattr(os, call, full))
    """
    full = "False False 0"
    assert lines(script) == ["False True 0"] * 3 + [full, "[]", full, full, full]


def test_homes_that_cannot_be_used(lines):
    script = """
        def home(path):
            for name in "TCSCHED_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
                os.environ.pop(name, None)
            os.environ.update({"HOME": str(path)} if path else {})
            pwd.getpwuid = {}.__getitem__

        def read_only():  # modes would not stop root
            home(root)
            is_stored(1)
            def refuse(event, arguments):
                writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                if writes or event in ("os.mkdir", "os.utime", "os.rename", "os.remove"):
                    raise OSError(errno.EROFS, "read-only")
            sys.addaudithook(refuse)
            assert not is_stored(2) and not is_stored(2)

        root.mkdir()
        (root / "file").touch()
        os.chdir(root)
        after(lambda: home(None))
        after(lambda: home(root / "file" / "home"))
        print(os.listdir(root))
        after(read_only)
    """
    assert lines(script) == ["False False 0", "False False 0", "['file']", "True True 0"]


def test_damaged_swapped_and_foreign_entries(lines):
    script = """
        def damaged(change):
            is_stored(1), is_stored(2)
            paths = sorted(cache.files())
            entries = [path.read_bytes() for path in paths]
            for path, entry, other in zip(paths, entries, entries[1:] + entries[:1]):
                path.write_bytes(change(entry, other))
        def garbled(entry, _):
            at = random.Random(len(entry)).randrange(len(entry))
            return entry[:at] + bytes([entry[at] ^ 1]) + entry[at + 1 :]
        for change in garbled, lambda a, b: a[: len(a) // 2], lambda a, b: b:
            after(lambda: damaged(change))

        def written_with(module, name, value):  # there, "Y = X + 1" gives other code
            from tcsched.runtime.cpu import entry
            shutil.rmtree(root)
            for user in (cpu, entry) if name == "host" else [module]:
                setattr(user, name, value)
            trap = "define i32 @kernel(ptr %a) { call void @llvm.trap() ret i32 0 }"
            compile = jit._compiled
            jit._compiled = lambda text, target, form: compile(trap, target, form)
            for _ in range(2):
                kernel = tc.define("def f(float(N) X) -> (Y) { Y(i) = X(i) + 1 }").compile((2,))
            assert compilation_of(kernel).was_stored
        from dataclasses import replace
        from tcsched.targets import cpu
        here = cpu.host()
        there = replace(here, target=replace(here.target, cpu="generic"))
        for other in (jit, "version", lambda: "99"), (None, "host", lambda: there):
            assert in_child(lambda: written_with(*other)) == 0
            after(lambda: None)
    """
    assert lines(script) == ["False True 0"] * 5


def test_processes_that_write_and_evict_at_once(lines):
    script = """
        cache.MAX_BYTES = 16 * 3 * 4096
        def busy(seed):
            for n in random.Random(seed).choices(range(100), k=150):
                name, content = cache.key(str(n)), bytes([n]) * 4000
                assert cache.read(name) in (None, content)
                cache.write(name, content)
                if n < 2:
                    is_stored(n)
        children = []
        for seed in range(4):
            if not (child := os.fork()):
                busy(seed)
                os._exit(0)
            children.append(child)
        print([os.waitpid(child, 0)[1] for child in children])
        for digit in "0123456789abcdef":  # each writer may have added one past the bound
            cache.write(digit * 2, b"")
        print(16 < len(cache.files()) <= 16 * 3)
    """
    assert lines(script) == ["[0, 0, 0, 0]", "True"]
