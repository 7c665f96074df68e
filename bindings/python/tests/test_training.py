"""What gocomm.xgboost and gocomm.lightgbm have in common, on workers that stay."""

import asyncio
import os
import signal
import threading
import traceback

import numpy as np
import pytest

import gocomm
from boosting import LIGHTGBM, ROWS, XGBOOST, Gate, both, da, distributed, error_of, sample, spread
from clusters import local_cluster, pids
from libraries import require
from ranks import DEADLINE, until

dd, pd, psutil = require("dask.dataframe"), require("pandas"), require("psutil")
sparse = require("scipy.sparse")


def holdings(client):
    """The workers' descriptors and descendants, and Dask's tasks."""
    workers = [psutil.Process(pid) for pid in pids(client).values()]
    return (
        sum(worker.num_fds() for worker in workers),
        sum(len(worker.children(recursive=True)) for worker in workers),
        len(client.cluster.scheduler.tasks),
    )


def await_the_ranks_end(client):
    def running():
        return sum(thread.name == "gocomm" for thread in threading.enumerate())

    until(lambda: not any(client.run(running).values()), "the ranks to end")


@both
def test_25_trainings_in_a_row_leave_nothing_behind(client, caplog, library):
    X, y = spread(client, *sample(600), pieces=3)
    first = library.predict(library.train(client, X, y, 2), sample(50)[0])
    descriptors, processes, tasks = holdings(client)
    for _ in range(24):
        result = library.train(client, X, y, 2, retries=0)
        np.testing.assert_array_equal(library.predict(result, sample(50)[0]), first)
    assert "goes on" not in caplog.text
    bounds = descriptors + 15, processes, tasks  # Dask's pools of connections may have grown
    until(lambda: all(np.less_equal(holdings(client), bounds)), "the workers to clean up")


@pytest.mark.parametrize(
    "pair",
    [(XGBOOST, XGBOOST), (LIGHTGBM, LIGHTGBM), (XGBOOST, LIGHTGBM)],
    ids="{0[0]}-{0[1]}".format,
)
def test_two_trainings_share_the_workers(client, pair):
    features, target = sample()
    X, *targets = spread(client, features, target, -target)
    gate = Gate(2)
    with (
        gate.training(pair[0], client, X, targets[0], 5) as first,
        gate.training(pair[1], client, X, targets[1], 5) as second,
    ):
        gate.reach(2, first, ranks=6)
        gate.open(2)
        results = first.result(DEADLINE), second.result(DEADLINE)
    for library, y, result in zip(pair, targets, results):
        alone = library.train(client, X, y, 5)
        assert np.array_equal(library.predict(result, features), library.predict(alone, features))


@both
def test_a_worker_has_no_rows(client, library):
    features, target = sample()
    X, y = spread(client, features, target, pieces=3)
    keep = spread(client, np.arange(ROWS) >= ROWS // 3, pieces=3)[0]
    assert library.rows(library.train(client, X[keep], y[keep], 2)) == [ROWS * 2 // 3] * 2
    X, y = spread(client, features, target, pieces=2)
    assert library.rows(library.train(client, X, y, 2)) == [ROWS] * 2


@both
def test_lazy_collections_of_each_kind(client, library):
    features, target = sample()
    frame = dd.from_pandas(pd.DataFrame(features, columns=list("abcdef")).assign(y=target), 5)
    blocks = da.from_array(features, chunks=(1100, 4))
    matrices = blocks.rechunk({1: -1}).map_blocks(sparse.csr_matrix)
    for X, y in [
        (frame.drop(columns="y"), frame.y),
        (frame[list("abcdef")].values, frame.y.values),  # of unknown lengths
        (blocks, da.from_array(target, chunks=700)),
        (matrices, da.from_array(target, chunks=1100)),
    ]:
        result = library.train(client, X, y, 20)
        assert library.rows(result) == [ROWS] * 20
        named = (
            pd.DataFrame(features, columns=list("abcdef")) if hasattr(X, "columns") else features
        )
        assert np.std(library.predict(result, named) - target) < 1.05


@both
def test_weights(client, library):
    features, target = sample()
    wrong = np.arange(ROWS) % 2 == 0
    X, y, weight = spread(client, features, np.where(wrong, -target, target), 1.0 - wrong)
    assert error_of(library, library.train(client, X, y, 20, weight=weight)) < 1.15


@both
def test_partitions_have_categories_of_their_own(client, library):
    values = dict(zip("abcdef", [5, -3, 0, 9, -7, 2]))

    def partition(letters):
        kinds = np.random.default_rng(0).choice(list(letters), 900)
        return pd.DataFrame({"kind": pd.Categorical(kinds), "y": [values[k] for k in kinds]})

    frame = dd.from_map(partition, ["abcdef", "fb", "dca"], enforce_metadata=False)
    result = library.train(client, frame[["kind"]], frame.y, 30, valid=(frame[["kind"]], frame.y))
    asked = pd.DataFrame({"kind": pd.Categorical(list("fdb"), categories=list("fdb"))})
    np.testing.assert_allclose(library.predict(result, asked), [2, 9, -3], atol=0.1)

    frame = dd.from_map(partition, ["fd", "df"], enforce_metadata=False)
    result = library.train(client, frame[["kind"]], frame.y, 5, model=result)
    np.testing.assert_allclose(library.predict(result, asked), [2, 9, -3], atol=0.1)


@both
def test_early_stopping_with_an_evaluation_set_on_one_worker(client, library):
    X, y = spread(client, *sample())
    result = library.train(client, X, y, 500, valid=spread(client, *sample(900, 2), pieces=1))
    assert 15 < library.best_round(result) < 100


@both
def test_continuing_from_a_model_or_its_file(client, library, tmp_path):
    X, y = spread(client, *sample())
    start = library.train(client, X, y, 3)
    path = tmp_path / "model.json"
    (start["booster"] if library is XGBOOST else start).save_model(path)
    whole = library.predict(library.train(client, X, y, 6), sample()[0])
    for model in start, path, str(path):
        result = library.train(client, X, y, 3, model=model)
        np.testing.assert_allclose(library.predict(result, sample()[0]), whole, atol=1e-4)


@both
def test_an_exception_on_one_rank_ends_the_training(client, caplog, library, tmp_path):
    def fail_on_one_rank(index):
        if index == 2:
            try:
                os.mkdir(tmp_path / "taken")
            except FileExistsError:
                return
            raise ZeroDivisionError("in my callback")

    workers = pids(client)
    X, y = spread(client, *sample())
    with pytest.raises(ZeroDivisionError, match=r"in my callback.*Dask worker tcp://") as caught:
        library.train(client, X, y, 5, hook=fail_on_one_rank)
    assert "fail_on_one_rank" in "".join(traceback.format_exception(caught.value))
    assert "goes on" not in caplog.text
    assert pids(client) == workers


@both
def test_bad_input_is_named(client, library):
    features, target = sample(600)
    X, y = spread(client, features, target, pieces=3)
    lock = threading.Lock()
    for arguments, options, text in [
        ((features, y), {}, "X must be a Dask array"),
        ((X, None), {}, "y must be a Dask array"),
        ((y, y), {}, "two dimensions"),
        ((X, y[:400]), {}, "y has 2 partitions and X has 3"),
        ((X, y[:-1]), {}, "200 rows of X and 199 of y"),
        ((X[:0], y[:0]), {}, "the training set has no rows"),
        ((X, y), {"valid": (X[:0], y[:0])}, "evaluation set 0 has no rows"),
        ((X, y), {"valid": (X[:, :2], y)}, "differ in their columns"),
        ((X, y), {"retries": -1}, "retries"),
        ((X, y), {"checkpoint_every": 0}, "checkpoint_every"),
        ((X, y), {"progress": "yes"}, "progress"),
        ((X, y), {"model": 3}, "must be a Booster or a path"),
        ((X, y), {"hook": lambda _: lock}, "cannot be pickled"),
    ]:
        with pytest.raises(gocomm.InvalidArgumentError, match=text):
            library.train(client, *arguments, 2, **options)
    with pytest.raises(Exception, match=r"Unknown objective.*nonsense"):
        library.train(client, X, y, 2, params={"objective": "nonsense"})
    with pytest.raises(ZeroDivisionError):
        library.train(client, X, y.map_blocks(lambda _: 1 // 0, meta=target[:0]), 2)


@both
def test_columns_in_another_order_are_refused(client, library):
    """Both libraries go by position, so each rank would take another feature for the same."""
    features, target = sample(600)
    frame = pd.DataFrame(features, columns=list("abcdef"))
    parts = [frame[:300], frame[300:][list("fedcba")]]
    mixed = dd.from_map(lambda n: parts[n], [0, 1], meta=frame[:0], enforce_metadata=False)
    X, y = dd.from_pandas(frame, 2), dd.from_pandas(pd.Series(target), 2)
    for given, valid in [(mixed, None), (X, (X[list("fedcba")], y))]:
        with pytest.raises(gocomm.InvalidArgumentError, match="column 0 is 'a' in one and 'f'"):
            library.train(client, given, y, 2, valid=valid)


@both
def test_an_asynchronous_client_cancels_and_trains_again(client, library):
    async def main():
        async with distributed.Client(client.scheduler.address, asynchronous=True) as other:
            X, y = (da.from_array(column, chunks=2000) for column in sample())
            gate = Gate()
            endless = asyncio.ensure_future(library.train(other, X, y, 10**6, hook=gate.hook))
            while not gate.ranks(1) and not endless.done():
                await asyncio.sleep(0.01)
            endless.cancel()
            with pytest.raises(asyncio.CancelledError):
                await endless
            return await library.train(other, X, y, 2)

    assert library.rows(asyncio.run(asyncio.wait_for(main(), DEADLINE))) == [ROWS] * 2
    await_the_ranks_end(client)


@both
def test_workers_that_are_threads(library):
    with local_cluster(2, processes=False) as client:
        X, y = spread(client, *sample())
        assert library.rows(library.train(client, X, y, 3)) == [ROWS] * 3


@both
def test_ctrl_c_stops_a_training_on_one_worker(client, library):
    def interrupt():
        until(lambda: gate.ranks(3), "the training")
        os.kill(os.getpid(), signal.SIGINT)

    X, y = spread(client, *sample(), pieces=1)
    gate = Gate()
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        library.train(client, X, y, 10**6, hook=gate.hook)
    await_the_ranks_end(client)


def test_the_progress_bar_is_for_terminals(client, capsys, monkeypatch):
    X, y = spread(client, *sample(600))
    LIGHTGBM.train(client, X, y, 4)
    assert "4/4" not in capsys.readouterr().err
    XGBOOST.train(client, X, y, 4, progress=True)
    assert "XGBoost: 100%" in capsys.readouterr().err
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    LIGHTGBM.train(client, X, y, 4)
    assert "4/4" in capsys.readouterr().err
    LIGHTGBM.train(client, X, y, 4, progress=False)
    assert "4/4" not in capsys.readouterr().err
