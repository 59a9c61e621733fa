def scenario():
    from fastapi import FastAPI
    from fastapi.testclient import TestClient
    from vllm.entrypoints import serve

    from vllm_gaudi.plugin.patches.patch import install
    from vllm_gaudi.plugin.patches.requests import http_app

    serve.register_vllm_serve_api_routers = lambda app: None
    install(http_app)
    app = FastAPI()
    serve.register_vllm_serve_api_routers(app)

    @app.post("/length")
    def length(body: dict):
        return len(body["text"])

    client = TestClient(app, headers={"Content-Type": "application/json"}, raise_server_exceptions=False)
    bodies = (r'{"text": "\ud83d\ude00"}', r'{"text": "\ud83d"}', "{}")
    return len(app.user_middleware), [client.post("/length", content=body).status_code for body in bodies]


def test_bodies_are_checked_once_and_a_fault_of_the_route_stays_a_500(in_vllm):
    assert in_vllm(scenario) == (1, [200, 400, 500])
