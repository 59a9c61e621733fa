from tests.support.soak import Traffic, soak


def test_short_soak(server):
    assert len(soak(server, 150, 0, Traffic({None: server.judge}))) == 5
