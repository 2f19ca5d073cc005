"""Messages about jobs reach a real mail server or command, and nothing else."""

import datetime
import email
import email.policy
import ssl
from contextlib import closing

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from slacktide._slurm import mail
from tests import ports
from tests.harness import eventually
from tests.postgres import Heads


class Inbox(list):
    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.append((envelope.rcpt_tos, message))
        return "250 OK"


def certificate_of_localhost(path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=mail")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + secret)
    return path


@pytest.fixture
def mail_server(tmp_path):
    """It takes mail only over TLS, and with the password."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_of_localhost(tmp_path / "mail.pem"))
    with closing(ports.reserve("127.0.0.1")) as holder:
        server = Controller(
            Inbox(),
            hostname="127.0.0.1",
            port=holder.getsockname()[1],
            ready_timeout=60,
            tls_context=context,
            require_starttls=True,
            auth_required=True,
            authenticator=lambda *given: AuthResult(success=given[-1].password == b"sesame"),
        )
        server.start()
        yield server
        server.stop()


def test_a_job_sends_one_mail_to_those_whom_the_operator_allows(cluster, mail_server):
    (cluster.folder / "password").write_text("sesame\n")
    cluster.env["SSL_CERT_FILE"] = str(cluster.folder / "mail.pem")
    cluster.start(
        f"""
        [notify]
        smtp = "localhost:{mail_server.port}"
        encryption = "starttls"
        login = "cluster"
        password_file = "password"
        domain = "lab.example"
        allow = ["group@lab.example"]
        """,
        n1=2,
    )
    inbox, name = mail_server.handler, "naïve =?utf-8?q?=0ABcc:_eve@evil.example?="
    assert cluster.submit(["true"], notify="fail").wait().state == "succeeded"
    job = cluster.submit(
        ["sh", "-c", "echo $KEY; exit $((SLACKTIDE_TASK == 2)) # hunter2"],
        name=name,
        array="1-3",
        env={"KEY": "hunter2"},
        notify=["end", "fail"],
        notify_to="group@lab.example,eve@evil.example",
    )
    [warning] = job.warnings
    assert "not let you send to 'eve@evil.example'" in warning
    [(recipients, message)] = eventually(lambda: inbox)
    assert set(recipients) == {f"{job.status().user}@lab.example", "group@lab.example"}
    assert message["Subject"] == f"Slacktide job {job.id} failed: {name}"
    assert "2 succeeded" in message.get_content()
    assert "1 failed" in message.get_content()
    assert "Bcc" not in message
    assert "hunter2" not in message.get_content()
    job.retry()
    eventually(lambda: len(inbox) > 1)
    eventually(lambda: cluster.journal_says("SELECT count(*) FROM outbox") == 0)
    assert len(inbox) == 2
    assert "sesame" not in cluster.log("server")


def test_a_hung_command_holds_up_nothing_and_a_restart_sends_what_waited_as_one(cluster):
    (script := cluster.folder / "notifier").write_text(
        "#!/bin/sh\n[ -e mended ] || { touch hung; exec sleep 600; }\ncat >> sent\n"
        'echo "$# $SLACKTIDE_NOTIFY_SUBJECT" >> subjects\n'
    )
    script.chmod(0o755)
    cluster.start('[notify]\ncommand = ["./notifier"]\n', n1=1)
    cluster.submit(["true"], name="$(touch injected)", notify="begin,end").wait()
    eventually((cluster.folder / "hung").exists)
    assert cluster.submit(["true"]).wait().state == "succeeded"
    cluster.client.cancel(cluster.client.submit_many([["true"]] * 150, hold=True, notify="fail"))
    cluster.server.kill()
    cluster.server.wait()
    (cluster.folder / "mended").touch()
    cluster.start_server()
    eventually(lambda: cluster.journal_says("SELECT count(*) FROM outbox") == 0)
    subjects = (cluster.folder / "subjects").read_text()
    assert subjects == "0 Slacktide, 151 jobs: 1 began, 1 succeeded, 150 cancelled\n"
    sent = (cluster.folder / "sent").read_text()
    assert "Job 1 succeeded: $(touch injected)" in sent
    assert "And 52 more." in sent
    assert not (cluster.folder / "injected").exists()


@pytest.mark.parametrize(
    ("kinds", "events", "warned"),
    [
        ("ALL", ["begin", "end"], 0),
        ("end,Fail,TIME_LIMIT", ["end", "fail"], 0),
        ("END,ARRAY_TASKS,TIME_LIMIT_90", ["end"], 1),
        ("NONE", [], 0),
    ],
)
def test_slurms_kinds_of_mail_become_events(kinds, events, warned):
    warnings = []
    read = mail.read({"mail-type": kinds, "mail-user": "ana"}, warnings)
    assert (read, len(warnings)) == ((events, ["ana"] if events else []), warned)


def test_a_standby_sends_what_the_leader_could_not(cluster, url):
    script = "[ -e mended ] || { touch failed; exit 1; }; echo $SLACKTIDE_NOTIFY_SUBJECT >> sent"
    config = f'[notify]\ncommand = ["sh", "-c", "{script}"]'
    heads = Heads(cluster, url, config, a="127.0.0.1", b="127.0.0.1")
    heads.start_all()
    cluster.submit(["true"], hold=True, notify="end").cancel()
    eventually((cluster.folder / "failed").exists)
    heads.processes["a"].kill()
    heads.processes["a"].wait()
    (cluster.folder / "mended").touch()
    eventually(lambda: "message sent" in cluster.log("b"))
    assert set((cluster.folder / "sent").read_text().splitlines()) == {
        "Slacktide job 1 cancelled: true"
    }
