from bench.fuzz import FLAGS, fuzz
from bench.harness.servers import serve


def test_schemathesis_finds_no_server_error_and_no_hang(synthetic):
    with serve(synthetic("tiny"), *FLAGS) as server:
        statuses = fuzz(server, cases=100, seed=0)
        paths = server.http.get("/openapi.json").json()["paths"]
        assert statuses.keys() == {f"{method.upper()} {path}" for path in paths for method in paths[path]}
        assert {200, 400} <= {*statuses["POST /v1/chat/completions"], *statuses["POST /v1/completions"]}
        assert server.healthy()
        assert "Traceback" not in server.log()
