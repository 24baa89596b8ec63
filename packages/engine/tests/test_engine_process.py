"""An engine in its process: threads, closing, forking and imports."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import tokenizers
from engine_graphs import decoder, lookup, tokens
from engine_scripts import run_python
from usual_graphs import Usual

import modelkiln.engine
from modelkiln.contract import InputError
from modelkiln.engine import Engine, build


def test_the_public_names():
    assert modelkiln.engine.__all__ == ["Completion", "Engine", "Piece", "build"]


def test_threads_share_an_engine(llama):
    def work(index):
        prompt = tokens(1 + 13 * (index % 12))
        if index % 3 == 0:
            return llama.logits(prompt).tobytes()
        if index % 3 == 1:
            return llama.generate(prompt, max_tokens=30, temperature=1, seed=index)
        with llama.stream(prompt) as stream:
            return [next(stream) for _ in range(index)]

    alone, interval = list(map(work, range(48))), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(48))) == alone
    finally:
        sys.setswitchinterval(interval)


def test_a_waiting_thread_is_woken_and_does_not_poll(llama_folder, monkeypatch):
    monkeypatch.setattr("modelkiln.engine.turns._FORGOTTEN_S", 240)
    monkeypatch.setattr("time.sleep", None)
    with Engine.load(llama_folder, 1, speculation="lookup", tree_size=5) as engine:

        def work(seed):
            return engine.generate(tokens(70) + tokens(3, seed=seed), max_tokens=30)

        pool = ThreadPoolExecutor(6)
        together = list(pool.map(work, range(24), timeout=120))
        pool.shutdown()
        assert together == list(map(work, range(24)))


def test_a_closed_engine_says_so(llama_folder):
    with Engine.load(llama_folder) as engine:
        started, finished = engine.stream([1]), engine.stream([2], max_tokens=1)
        next(started)
    engine.close()
    for call in (engine.generate, engine.stream, engine.logits, lambda _: next(started)):
        with pytest.raises(InputError, match="closed"):
            call([1])
    assert [piece.finish_reason for piece in finished] == ["length"]


def test_closing_while_threads_generate(llama):
    started = Barrier(5)

    def work():
        started.wait()
        with pytest.raises(InputError, match="closed"):
            while True:
                llama.generate(tokens(40))

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(work) for _ in range(4)]
        started.wait()
        try:
            llama.generate(tokens(3), max_tokens=20)
        finally:
            llama.close()
    assert [future.result() for future in futures] == [None] * 4


def test_a_stream_outlives_its_engine(llama, llama_folder):
    engine = Engine.load(llama_folder)
    stream, scheduler = engine.stream([1], max_tokens=5), weakref.ref(engine._scheduler)
    del engine
    assert list(stream) == list(llama.stream([1], max_tokens=5))
    del stream
    assert scheduler() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_close_gives_back_threads_and_memory(built):
    script = """
        import os, sys, time
        from modelkiln.engine import Engine

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        def threads(expected):  # a joined thread stays listed for a moment
            for _ in range(1000):
                if len(os.listdir("/proc/self/task")) == expected:
                    break
                time.sleep(0.01)
            return len(os.listdir("/proc/self/task"))

        engine = Engine.load(sys.argv[1], threads=4)
        stream = engine.stream([1])
        next(stream)
        before, count = resident(), threads(4)
        engine.close()
        print(count, threads(1), before - resident())
    """
    table = np.eye(2048)
    count, left, freed = map(int, run_python(script, built(lookup(table))).split())
    assert (count, left) == (4, 1)
    assert freed > 0.9 * 4 * table.size


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_threads_sleep_and_wake(llama_folder):
    script = """
        import os, pathlib, sys, time
        from modelkiln.engine import Engine

        def workers():
            tasks = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            stats = (pathlib.Path(f"/proc/self/task/{task}/stat").read_text() for task in tasks)
            return "".join(stat.rpartition(") ")[2][0] for stat in stats)

        engine = Engine.load(sys.argv[1], threads=4)
        first = engine.generate([1, 2, 3], max_tokens=8)
        for _ in range(1000):
            if (states := workers()) == "SSS":
                break
            time.sleep(0.01)
        print(states, engine.generate([1, 2, 3], max_tokens=8) == first)
    """
    assert run_python(script, llama_folder).split() == ["SSS", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_ended_request_gives_its_pages_back_and_spares_the_others(built):
    script = """
        import os, sys
        from modelkiln.engine import Engine

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

        engine = Engine.load(sys.argv[1], threads=2, prefix_cache=False)
        prompt = list(range(150))
        alone = engine.generate(prompt, max_tokens=8).token_ids
        other = engine.stream(prompt, max_tokens=8)
        found = next(other).token_ids
        long = engine.stream([7] * 400)
        next(long)
        before = resident()
        long.close()
        freed = before - resident()
        found += [token for piece in other for token in piece.token_ids]
        print(freed, found == alone)
    """
    shape = {"hidden": 8, "inner": 8, "layers": 8, "heads": 16, "kv_heads": 16, "head_size": 128}
    freed, same = run_python(script, built(decoder(**shape))).split()
    assert int(freed) > 0.9 * 400 * 8 * 16 * 128 * 2 * 4
    assert same == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_cache_that_does_not_fit_the_machine(built, monkeypatch):
    script = """
        import resource, sys
        from modelkiln.contract import LimitError
        from modelkiln.engine import Engine

        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
        try:
            Engine.load(sys.argv[1], threads=1)
        except LimitError as error:
            print(error)
    """
    monkeypatch.setattr("modelkiln.engine.footprint.memory_budget", lambda: 1 << 40)  # elsewhere
    folder = built(decoder(rotary=None), max_kv_cache_capacity=10**8)
    assert "--max-kv-cache-capacity" in run_python(script, folder).split()


FORKING = """
    import os, signal, sys, threading
    from modelkiln.engine import Engine

    engine = Engine.load(sys.argv[1], threads=2)
    expected = engine.generate([1, 2], max_tokens=20)

    def fork(child):
        if (pid := os.fork()) == 0:
            signal.alarm(100)
            right = child()
            engine.close()
            os._exit(0 if right else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def generates():
        return engine.generate([1, 2], max_tokens=20) == expected
"""


def test_a_forked_child_and_its_parent_both_go_on(llama_folder):
    script = """
    stream = engine.stream([1, 2], max_tokens=20)
    first = next(stream).token_ids

    def continues():
        return first + [piece.token_ids[0] for piece in stream] == expected.token_ids

    for child in (generates, continues, lambda: True):
        fork(child)
    print(continues(), generates())
    """
    assert run_python(FORKING + script, llama_folder).split() == ["0", "0", "0", "True", "True"]


def test_forking_while_another_thread_is_in_a_step(llama_folder):
    script = """
    inside, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # hooks run last first
    session = engine._scheduler._session

    class Held:
        def step(self, *arguments):
            engine._scheduler._session = session
            inside.set()
            forking.wait()
            return session.step(*arguments)

    engine._scheduler._session = Held()
    results = []
    thread = threading.Thread(target=lambda: results.append(generates()))
    thread.start()
    inside.wait()
    fork(generates)
    thread.join()
    print(*results)
    """
    assert run_python(FORKING + script, llama_folder).split() == ["0", "True"]


def test_forking_on_the_onnxruntime_back_end(tmp_path):
    bundle = decoder(graph=Usual).save(tmp_path / "bundle")
    folder = build(bundle, tmp_path / "engine", backend="onnxruntime", max_input_len=32)
    script = """
    from modelkiln.contract import DamagedFileError

    stream = engine.stream([1, 2], max_tokens=20)
    first = next(stream).token_ids

    def continues():
        return first + [piece.token_ids[0] for piece in stream] == expected.token_ids

    def has_threads():
        return generates() and len(os.listdir("/proc/self/task")) > 1

    for child in (has_threads, continues, lambda: True):
        fork(child)

    inside, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set)  # hooks run last first
    decoder = engine._scheduler.decoder

    def held(*arguments):
        del decoder.run
        inside.set()
        forking.wait()
        return decoder.run(*arguments)

    decoder.run, results = held, []
    thread = threading.Thread(target=lambda: results.append(generates()))
    thread.start()
    inside.wait()
    fork(generates)
    thread.join()

    def refuses_another_model():
        try:
            generates()
        except DamagedFileError as error:
            return "plan.json" in str(error)

    os.truncate(sys.argv[1] + "/plan.json", 1)
    fork(refuses_another_model)
    print(*results, continues())
    """
    assert run_python(FORKING + script, folder).split() == [*"00000", "True", "True"]


def test_generating_imports_neither_numpy_nor_onnx(tmp_path):
    config = {"chat_template": "{{ messages[0].content }}"}
    bundle = lookup([[0, 1], [1, 0]]).save(tmp_path / "bundle", tokenizer_config=config)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    words.save(str(bundle / "tokenizer.json"))
    script = """
        import sys
        from modelkiln.engine import Engine

        with Engine.load(sys.argv[1]) as engine:
            for prompt in ("a", [0], [{"role": "user", "content": "a"}]):
                print(engine.generate(prompt, max_tokens=1, temperature=0.01, top_p=0.9).text)
        heavy = {"numpy", "onnx", "onnx_ir", "onnxruntime", "torch", "transformers"}
        print(*heavy & sys.modules.keys())
    """
    assert run_python(script, build(bundle, tmp_path / "engine")).split() == ["b"] * 3
