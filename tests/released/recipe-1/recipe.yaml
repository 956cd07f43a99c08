# How shout-detector.onnx was made. docs/training.md explains each key.
format: 1
version: "1.1"
seed: 0
held_out_share: 0.06

# Chosen on the development corpus, after training. Changing them needs only a new export.
bias: {scream: 1, shout: 1, baby: 0.3, song: 0.3, machine: 1.5, background: 2.8}
rule: {threshold: 0.926, release: 0.3, vote_s: 0.12, hold_s: 4.0, alarm_evidence_s: 4.2}

voice:
  steps: 16000
  scenes_per_step: 12
  learning_rate: 0.003
  weight_decay: 0.05
  channels: [16, 32, 48, 48]
  dense_units: 128
  lstm_units: 128
  bed_minutes: 120
  masked_share: 0.6
  false_alarm_cost: 1

environment:
  steps: 2200
  rides_per_step: 12
  learning_rate: 0.004
  weight_decay: 0.1
  lstm_units: 64
  rides: 1400

sounds:
  # Real voices. The doubtful cries matter: they bring many more speakers.
  screams: {kind: scream, weight: 8, labels: scream, speed: [0.8, 1.4], snr_db: [2, 26], strain: 0.3, bend_octaves: 0.2}
  cries: {kind: scream, weight: 7, labels: unsure, speed: [1.0, 1.4], snr_db: [2, 26], trust: 0.5, strain: 0.3, bend_octaves: 0.2}
  shouts: {kind: shout, weight: 4.5, labels: shout, sources: [kenney, sdap, nexuiz, cdda], speed: [0.85, 1.25], snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.12}
  anger: {kind: shout, weight: 4.5, labels: shout, sources: emodb, speed: [0.95, 1.3], snr_db: [0, 24], trust: 0.7, bend_octaves: 0.12}

  # Real voices, changed.
  screams_imitated: {kind: scream, weight: 1.5, labels: scream, style: imitation, clips: 1000, speed: [0.85, 1.25], snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  screams_retuned: {kind: scream, weight: 1.5, labels: scream, style: retuned, clips: 900, speed: [0.9, 1.25], snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  screams_from_cries: {kind: scream, weight: 1.5, labels: [scream, unsure], style: scream, clips: 2400, snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  screams_from_words: {kind: scream, weight: 0.8, labels: [speech, shout], style: scream, clips: 600, snr_db: [-1, 24]}
  shouts_from_talk: {kind: shout, weight: 6.5, labels: [speech, announcement], style: shout, clips: 4400, snr_db: [-1, 24]}
  shouts_from_anger: {kind: shout, weight: 3.5, labels: shout, style: shout, clips: 1600, snr_db: [-1, 24]}
  shouts_from_cries: {kind: shout, weight: 1, labels: unsure, style: shout, clips: 700, snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  talk_raised: {kind: shout, weight: 2, labels: [speech, announcement], style: raised, clips: 1800, snr_db: [0, 24]}
  cries_raised: {kind: shout, weight: 2, labels: [unsure, shout], style: raised, clips: 1600, snr_db: [0, 24], strain: 0.15, bend_octaves: 0.1}

  # No recording behind them. The demo and the simulator sound like these.
  formant_screams: {kind: scream, weight: 0.6, synthesiser: syllables, style: scream, clips: 450}
  formant_shouts: {kind: shout, weight: 0.6, synthesiser: syllables, style: shout, clips: 450}
  formant_talk: {kind: speech, weight: 0.6, synthesiser: syllables, style: talk, clips: 300}

  # Harmless voices, also through each treatment, so that no treatment gives the class away.
  talk: {kind: speech, weight: 17, labels: speech, speed: [0.87, 1.13], snr_db: [-5, 20], loudspeaker: 0.12, bend_octaves: 0.08}
  announcements: {kind: speech, weight: 4, labels: announcement, speed: [0.85, 1.15], loudspeaker: 0.8, bend_octaves: 0.08}
  talk_vocoded: {kind: speech, weight: 5, labels: [speech, announcement], style: talk, clips: 2000, snr_db: [-5, 20], loudspeaker: 0.2}
  talk_retuned: {kind: speech, weight: 2.5, labels: [speech, announcement], style: retuned, clips: 900, snr_db: [-5, 20], loudspeaker: 0.2}
  laughter: {kind: nonverbal, weight: 3.5, labels: laugh, bend_octaves: 0.08}
  murmurs: {kind: nonverbal, weight: 0.7, labels: murmur, snr_db: [-5, 15]}
  coughs: {kind: nonverbal, weight: 0.7, labels: cough, speed: [0.75, 1.3]}
  voices_imitated: {kind: nonverbal, weight: 0.7, labels: [laugh, murmur], style: imitation, clips: 500}
  babies: {kind: baby, weight: 3, labels: baby, trust: 0.7, bend_octaves: 0.08}
  singing: {kind: song, weight: 0.7, labels: sing, speed: [0.8, 1.2]}
  singing_vocoded: {kind: song, weight: 1.7, labels: speech, style: song, clips: 600}

  # Other real sounds.
  music: {kind: machine, weight: 3, labels: music, speed: [0.7, 1.4], loudspeaker: 0.3}
  animals: {kind: background, weight: 1.3, labels: animal, speed: [0.85, 1.2]}
  chimes: {kind: machine, weight: 3, labels: [chime, siren], speed: [0.6, 1.6], loudspeaker: 0.4}
  squeals: {kind: machine, weight: 3, labels: squeal, speed: [0.5, 1.6]}
  machinery: {kind: background, weight: 3.5, labels: [door, compressor, motor, other, departure, arrival], speed: [0.6, 1.7]}

  # Other synthetic sounds.
  drones: {kind: machine, weight: 0.4, labels: [scream, unsure, shout], style: drone, clips: 2000, speed: [0.8, 1.25], loudspeaker: 0.2}
  buzzers: {kind: machine, weight: 3.5, synthesiser: buzzer, clips: 3000, speed: [0.8, 1.25], loudspeaker: 0.3}
  jingles: {kind: machine, weight: 3, synthesiser: jingle, clips: 1200, speed: [0.8, 1.25], loudspeaker: 0.5}
  instruments: {kind: machine, weight: 1.3, synthesiser: instrument, clips: 700, speed: [0.8, 1.25]}
  sirens: {kind: machine, weight: 0.8, synthesiser: siren, clips: 400, speed: [0.8, 1.25]}
  synthetic_squeals: {kind: machine, weight: 2.5, synthesiser: squeal, clips: 2000, speed: [0.8, 1.25]}
  whines: {kind: machine, weight: 2, synthesiser: whine, clips: 1000, speed: [0.8, 1.25], snr_db: [-6, 20]}
  bells: {kind: machine, weight: 1, synthesiser: bell, clips: 400, speed: [0.8, 1.25]}
  air: {kind: background, weight: 0.5, synthesiser: air_release, clips: 200, speed: [0.7, 1.3]}
  knocks: {kind: background, weight: 0.5, synthesiser: knock, clips: 200, speed: [0.7, 1.3]}
  doors: {kind: background, weight: 0.8, synthesiser: door, clips: 300, speed: [0.7, 1.3]}
  pumps: {kind: background, weight: 0.6, synthesiser: pump, clips: 300, speed: [0.7, 1.3]}
