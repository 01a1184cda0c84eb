import pytest

from kvrelay.bootstrap.client import BootstrapClient
from kvrelay.protocol.addresses import http_urls
from kvrelay.protocol.errors import StartupError
from tests.support.bootstrap import Member, Replica
from tests.support.cluster import eventually


def test_urls_are_taken_as_people_type_them():
    typed = " a.example:1/ , https://b/under/,[::1]:3,http://a.example:1,"
    assert http_urls(typed, "--flag") == ["http://a.example:1", "https://b/under", "http://[::1]:3"]


@pytest.mark.parametrize(
    "typed",
    ["", " , ", "http://", "a:b", "a:0", "a:65536", "::1:80", "[::1", "[x]:1", "tcp://a:1", "a:1 b:2", "a..b", "a:1,?"],
)
def test_a_malformed_url_is_one_line(typed):
    with pytest.raises(StartupError, match=r"^--bootstrap takes URLs .*$"):
        BootstrapClient(typed)


def test_a_password_in_a_url_is_not_repeated():
    with pytest.raises(StartupError) as raised:
        BootstrapClient("http://me:sesame@localhost:1")
    assert "sesame" not in str(raised.value)


def test_a_replica_that_was_just_turned_to_is_not_believed_about_a_removal():
    # Two memory servers share nothing, so the second is complete without the first one's node.
    with Replica() as first, Replica() as second:
        eventually(second.wait().complete)
        first.wait()
        with Member(f"{first.url},{second.url}") as router, Member(first.url, "absent"):
            router.sees("absent")
            with Member(second.url, "marker"):
                eventually(second.names)
                first.process.kill()
                eventually(lambda: "marker" in router.names)
                assert not router.dropped
                router.sees("marker")
