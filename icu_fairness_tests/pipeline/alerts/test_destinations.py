"""What each kind of destination receives, and that addresses stay secret. The servers are on loopback."""

import logging
import ssl
import subprocess

import pytest
from apprise.plugins.google_chat import NotifyGoogleChat

from icu_fairness.pipeline.alerts import destinations
from icu_fairness.pipeline.alerts.destinations import APPRISE_VARIABLE
from icu_fairness.storage import outbox
from icu_fairness_support.alert_senders import send_alert
from icu_fairness_support.alert_servers import serve_smtp, serve_smtp_with_login, serve_webhook
from icu_fairness_support.studies import invoke_cli

pytestmark = pytest.mark.slow

MARKUP = "<at>Ana</at> <users/all> <!channel> @all [click](http://127.0.0.1/) <b>São</b>\r\nBcc: x"


def assert_markup_is_escaped(text):
    assert "São" in text
    assert [token for token in ("<at>", "<users/all>", "<!channel>", "@all", "](", "\n") if token in text] == []


@pytest.fixture
def tls_context(tmp_path, monkeypatch):
    """A server's context with a self-signed certificate, which the clients trust."""
    key_path, certificate_path = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key_path, "-out", certificate_path], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path, key_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate_path))
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    return context


@pytest.fixture
def teams_server(tls_context, monkeypatch):
    """An HTTPS server, configured as a Teams workflow."""
    with serve_webhook(tls_context) as server:
        monkeypatch.setenv(APPRISE_VARIABLE, f"workflows://{server.host}/flow/signature?pa=yes")
        yield server


def test_addresses_are_not_stored_or_logged(study_directory, webhook, monkeypatch, caplog):
    workspace = study_directory.workspace
    caplog.set_level(logging.DEBUG)
    webhook.statuses = [503] * 2
    monkeypatch.setenv(APPRISE_VARIABLE, f"json://zquser:zqpassword@{webhook.host}/zqpath, nothing://zqhost/zqpath")
    send_alert(workspace)
    assert len(outbox.list_pending_deliveries(workspace)) == 3
    output = caplog.text + invoke_cli("history", study_directory.path).output
    assert "zq" not in output
    assert webhook.host not in output
    stored_bytes = b"".join(path.read_bytes() for path in workspace.store_directory.iterdir())
    secrets = ("zqtoken", "zquser", "zqpassword", "zqpath", webhook.host)
    assert [secret for secret in secrets if secret.encode() in stored_bytes] == []
    assert logging.getLogger("urllib3").level == logging.NOTSET


def test_webhook_receives_escaped_markup(study_directory, webhook):
    send_alert(study_directory.workspace, MARKUP)
    assert_markup_is_escaped(webhook.accepted_messages[0]["text"])


def test_webhook_redirect_is_failed_delivery(study_directory, webhook):
    webhook.statuses = [302]
    send_alert(study_directory.workspace)
    (delivery,) = outbox.list_pending_deliveries(study_directory.workspace)
    assert "redirect (302)" in delivery.last_error


def test_email_is_plain_text_without_injected_headers(study_directory, monkeypatch):
    with serve_smtp() as server:
        monkeypatch.setenv(APPRISE_VARIABLE, f"mailto://{server.host}?from=audit@example.org&to=a@example.org")
        send_alert(study_directory.workspace, MARKUP)
    (email,) = server.accepted_messages
    assert email.get_content_type() == "text/plain"
    assert "<b>São</b>" in email.get_content()
    assert (email["To"], email["Bcc"], email["Subject"]) == ("a@example.org", None, "Fairness audit: a run failed")


@pytest.mark.parametrize("mode", ["starttls", "ssl"])
@pytest.mark.parametrize(("password", "expected_count"), [("p%40ss", 1), ("wrong", 0)])
def test_email_is_sent_with_tls_and_login(study_directory, tls_context, monkeypatch, mode, password, expected_count):
    with serve_smtp_with_login(tls_context, mode == "ssl", b"audit", b"p@ss") as (host, messages):
        address = f"mailtos://audit:{password}@{host}?from=audit@example.org&to=a@example.org"
        monkeypatch.setenv(APPRISE_VARIABLE, address + ("&mode=ssl" if mode == "ssl" else ""))
        send_alert(study_directory.workspace)
    assert len(messages) == expected_count == 1 - len(outbox.list_pending_deliveries(study_directory.workspace))


def test_age_band_is_readable_in_chat(study_directory, webhook, teams_server):
    send_alert(study_directory.workspace, 'age "<60" (60-74).')
    card = teams_server.accepted_messages[0]["attachments"][0]["content"]
    assert {webhook.accepted_messages[0]["text"], card["body"][1]["text"]} == {'age "under 60" (60-74).'}


def test_google_chat_receives_only_escaped_text(study_directory, monkeypatch):
    with serve_webhook() as server:
        # A gchat:// address cannot set the host.
        monkeypatch.setattr(NotifyGoogleChat, "notify_url", f"http://{server.host}/{{workspace}}")
        monkeypatch.setenv(APPRISE_VARIABLE, "gchat://space/key/token")
        assert server.host in destinations.load_destinations()[0]._service.notify_url
        send_alert(study_directory.workspace, f"{MARKUP} (recall_gap)")
    (message,) = server.accepted_messages
    assert list(message) == ["text"]
    assert "\\" not in message["text"]
    assert_markup_is_escaped(message["text"].splitlines()[-1])


def test_teams_card_has_no_mention_or_image(study_directory, teams_server):
    send_alert(study_directory.workspace, MARKUP)
    (message,) = teams_server.accepted_messages
    card = message["attachments"][0]["content"]
    assert "entities" not in card["msteams"]
    assert [block["type"] for block in card["body"]] == ["TextBlock"] * 2
    assert_markup_is_escaped(card["body"][1]["text"])


def test_teams_alert_is_retried_after_errors_and_redirect(study_directory, teams_server):
    teams_server.statuses = [503, 429, 302]
    for _ in range(5):
        send_alert(study_directory.workspace)
    assert len(teams_server.accepted_messages) == 1
    assert teams_server.request_count == 4
