import numpy as np
import soundfile


def test_too_short_corpus_clip_is_rejected(run_cli, tmp_path):
    soundfile.write(tmp_path / "click.wav", np.full(50, 0.1), 16_000)
    (tmp_path / "clips.csv").write_text("file,label\nclick.wav,scream\n")
    result = run_cli("simulate", tmp_path / "ride.wav", "--duration", 3, "--corpus", tmp_path)
    assert result.status == 2
    assert "click.wav: shorter than 0.02 s" in result.errors[0]
