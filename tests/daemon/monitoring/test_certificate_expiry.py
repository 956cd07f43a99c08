from datetime import UTC, datetime, timedelta

import pytest
import trustme

from detector.daemon.monitoring.certificate_expiry import CertificateExpiryMonitor
from detector.protocol.reports import StatusFields
from detector.settings.broker import MqttSettings


@pytest.mark.parametrize(("days", "has_warning"), [(-1, True), (29, True), (31, False), (20_000, False)])
@pytest.mark.parametrize("key_type", trustme.KeyType)
def test_certificate_expiry_is_reported_30_days_ahead(tmp_path, days, has_warning, key_type):
    expiry = datetime.now(UTC).replace(microsecond=0) + timedelta(days=days)
    authority = trustme.CA()
    issued = authority.issue_cert("box", not_after=expiry, key_type=key_type)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "box.pem")
    monitor = CertificateExpiryMonitor(MqttSettings(ca_file=tmp_path / "ca.pem", cert_file=tmp_path / "box.pem"))
    assert monitor.add_status_fields(StatusFields()).certificate_expires == expiry.timestamp()
    assert list(monitor.problems) == ["certificate_expiring"] * has_warning
