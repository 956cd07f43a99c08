# The recipe of shout-detector.onnx. docs/training.md explains each key, and README.md says how it was run.
format: 1
version: "2.0"
seed: 0
held_out_share: 0.06

# Chosen on the development corpus, after training the voice network.
# The bias of the cries keeps the scale of the shout score as it was in model 1.1, so that stored thresholds still fit.
bias: {scream: 1.5, shout: 1.5, machine: 3, background: 3}
rule: {threshold: 0.926, release: 0.3, vote_s: 0.12, hold_s: 4.0, alarm_evidence_s: 4.2, alarm_threshold: 0.77}

voice:
  steps: 20000
  scenes_per_step: 10
  learning_rate: 0.002
  weight_decay: 0.05
  channels: [16, 32, 48, 48]
  dense_units: 128
  lstm_units: 128
  bed_minutes: 120
  masked_share: 0.4
  false_alarm_cost: 1

environment:
  steps: 2200
  rides_per_step: 12
  learning_rate: 0.004
  weight_decay: 0.1
  lstm_units: 64
  rides: 640

severity:
  steps: 1000
  episodes_per_step: 32
  learning_rate: 0.004
  weight_decay: 0.1
  lstm_units: 48
  episodes: 3600
  false_alarm_cost: 2
  shouting_weight: 3

sounds:
  # Real cries. The doubtful ones bring many more speakers.
  screams: {kind: scream, weight: 7, labels: scream, speed: [0.8, 1.4], snr_db: [2, 26], strain: 0.25, bend_octaves: 0.2}
  full_screams: {kind: scream, weight: 2.5, labels: scream, sources: [tgstation, berklee, soundfxlibrary, soundmonster, freesound, cdogs, cdda, ufoai, scratch], speed: [0.75, 1.4], snr_db: [2, 26], strain: 0.25, bend_octaves: 0.2}
  game_cries: {kind: scream, weight: 2.5, labels: unsure, sources: [0ad, freedoom, haeldb, megaglest, nexuiz, openarena, openrct2, qubodup, redeclipse, soldat, ufoai, wesnoth], speed: [1.0, 1.4], snr_db: [2, 26], trust: 0.5, strain: 0.3, bend_octaves: 0.2}
  outcries: {kind: scream, weight: 1.5, labels: unsure, sources: emogator, speed: [1.0, 1.4], snr_db: [2, 26], trust: 0.4, strain: 0.3, bend_octaves: 0.2}
  shouts: {kind: shout, weight: 5, labels: shout, sources: [kenney, sdap, nexuiz, cdda], speed: [0.85, 1.25], snr_db: [-3, 22], strain: 0.12, bend_octaves: 0.12}
  anger: {kind: shout, weight: 3, labels: shout, sources: emodb, speed: [0.95, 1.3], snr_db: [-2, 22], trust: 0.7, bend_octaves: 0.12}
  acted_shouts: {kind: shout, weight: 6, labels: shout, sources: [cremad, banglaser], speed: [0.95, 1.25], snr_db: [-2, 22], trust: 0.7, bend_octaves: 0.12}

  # Real voices, changed.
  screams_imitated: {kind: scream, weight: 1.2, labels: scream, style: imitation, clips: 1000, speed: [0.85, 1.25], snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  screams_retuned: {kind: scream, weight: 1, labels: scream, style: retuned, clips: 900, speed: [0.9, 1.25], snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  screams_from_cries: {kind: scream, weight: 1.5, labels: [scream, unsure, shout], style: scream, clips: 2400, snr_db: [-1, 24], strain: 0.1, bend_octaves: 0.1}
  shrieks: {kind: scream, weight: 1.4, labels: scream, style: shriek, clips: 2400, snr_db: [2, 26], strain: 0.05, bend_octaves: 0.05}
  shrieks_from_shouts: {kind: scream, weight: 0.4, labels: [shout, unsure], style: shriek, clips: 1600, snr_db: [2, 26], strain: 0.05, bend_octaves: 0.05}
  roars: {kind: scream, weight: 1, labels: [scream, shout], style: roar, clips: 2000, snr_db: [2, 26], strain: 0.05, bend_octaves: 0.05}
  shouts_from_talk: {kind: shout, weight: 4, labels: [speech, announcement], style: shout, clips: 3600, snr_db: [-3, 22]}
  shouts_from_anger: {kind: shout, weight: 4.5, labels: shout, style: shout, clips: 3000, snr_db: [-3, 22]}
  shouts_from_cries: {kind: shout, weight: 1, labels: unsure, style: shout, clips: 1200, snr_db: [-1, 24], strain: 0.1, bend_octaves: 0.1}
  talk_raised: {kind: shout, weight: 1, labels: [speech, announcement], style: raised, clips: 1200, snr_db: [0, 24]}
  cries_raised: {kind: shout, weight: 2, labels: [unsure, shout], style: raised, clips: 2000, snr_db: [0, 24], strain: 0.1, bend_octaves: 0.1}

  # No recording behind them. The demo and the simulator sound like these.
  formant_screams: {kind: scream, weight: 0.6, synthesiser: syllables, style: scream, clips: 450}
  formant_shouts: {kind: shout, weight: 0.6, synthesiser: syllables, style: shout, clips: 450}
  formant_talk: {kind: speech, weight: 0.6, lasting_weight: 0.2, synthesiser: syllables, style: talk, clips: 300}

  # Harmless voices, also through each treatment, so that no treatment gives the class away.
  talk: {kind: speech, weight: 13, lasting_weight: 2, labels: speech, speed: [0.87, 1.2], snr_db: [-5, 22], loudspeaker: 0.12, bend_octaves: 0.08}
  excited_talk: {kind: speech, weight: 3.5, lasting_weight: 1.5, labels: excited, speed: [0.9, 1.1], snr_db: [3, 22], loudspeaker: 0.08, trust: 0.7, bend_octaves: 0.08}
  announcements: {kind: speech, weight: 3.5, lasting_weight: 1, labels: announcement, speed: [0.85, 1.2], loudspeaker: 0.8, bend_octaves: 0.08}
  talk_vocoded: {kind: speech, weight: 4, lasting_weight: 0.5, labels: [speech, announcement, excited], style: talk, clips: 2400, snr_db: [-5, 20], loudspeaker: 0.2}
  talk_retuned: {kind: speech, weight: 2, labels: [speech, announcement], style: retuned, clips: 900, snr_db: [-5, 20], loudspeaker: 0.2}
  murmurs: {kind: nonverbal, weight: 0.7, labels: murmur, snr_db: [-5, 15]}
  coughs: {kind: nonverbal, weight: 0.7, lasting_weight: 0.2, labels: cough, speed: [0.75, 1.3]}
  murmurs_imitated: {kind: nonverbal, weight: 0.3, labels: murmur, style: imitation, clips: 300}
  laughter: {kind: laughter, weight: 3, lasting_weight: 0.7, labels: laugh, speed: [0.88, 1.35], bend_octaves: 0.1}
  loud_laughter: {kind: laughter, weight: 1.2, lasting_weight: 0.7, labels: laugh, style: hearty, clips: 2000, bend_octaves: 0.08}
  babies: {kind: baby, weight: 2.5, lasting_weight: 3, labels: baby, speed: [0.82, 1.2], snr_db: [-3, 24], strain: 0.03, bend_octaves: 0.12}
  loud_babies: {kind: baby, weight: 1.2, lasting_weight: 2, labels: baby, sources: esc10, speed: [0.8, 1.2], snr_db: [-3, 24], strain: 0.04, bend_octaves: 0.15}
  babies_vocoded: {kind: baby, weight: 1.2, lasting_weight: 2, labels: baby, style: wail, clips: 1800, snr_db: [-3, 24], bend_octaves: 0.08}
  loud_babies_vocoded: {kind: baby, weight: 0.4, lasting_weight: 1, labels: baby, sources: esc10, style: wail, clips: 500, snr_db: [-3, 24], bend_octaves: 0.08}
  singing: {kind: song, weight: 1, lasting_weight: 1, labels: sing, speed: [0.75, 1.35], loudspeaker: 0.15}
  singing_vocoded: {kind: song, weight: 1.5, lasting_weight: 2, labels: [speech, excited], style: song, clips: 2000, loudspeaker: 0.15}
  belting: {kind: song, weight: 0.3, lasting_weight: 0.6, labels: [shout, unsure], sources: [cremad, banglaser, emodb], style: song, clips: 1000, loudspeaker: 0.15}
  child_voices: {kind: children, weight: 0.3, lasting_weight: 0.7, labels: [speech, excited, laugh], style: child, clips: 2400, trust: 0.7}
  child_squeals: {kind: children, weight: 0, labels: [scream, shout], style: child, clips: 800, speed: [1.0, 1.5]}

  # Groups.
  laughing_fits: {kind: laughter, weight: 0.7, lasting_weight: 1, arrangement: fit, voices: [laughter, loud_laughter], clips: 500}
  laughing_groups: {kind: laughter, weight: 0.5, lasting_weight: 1.2, arrangement: chatter, voices: [laughter, loud_laughter], clips: 300}
  parties: {kind: crowd, weight: 0.3, lasting_weight: 1.5, arrangement: chatter, voices: [talk, excited_talk, excited_talk, laughter, loud_laughter], clips: 400, snr_db: [-3, 18]}
  markets: {kind: crowd, weight: 0.1, lasting_weight: 1, arrangement: chatter, voices: [talk, talk, talk, talk, announcements, excited_talk, excited_talk, child_voices, shouts_from_talk], clips: 500, snr_db: [-3, 18]}
  playgrounds: {kind: children, weight: 0.4, lasting_weight: 2.5, arrangement: chatter, voices: [child_voices, child_voices, child_voices, child_squeals], clips: 600, snr_db: [-3, 18], speed: [0.9, 1.2]}
  cheers: {kind: crowd, weight: 0.3, lasting_weight: 0.7, arrangement: cheer, voices: [shouts_from_talk, acted_shouts, excited_talk, child_voices, loud_laughter], clips: 200, snr_db: [-3, 18]}
  chants: {kind: crowd, weight: 0.1, lasting_weight: 0.4, arrangement: chant, voices: [shouts_from_talk, excited_talk, singing_vocoded], clips: 150, snr_db: [-3, 18]}
  buskers: {kind: song, weight: 0.4, lasting_weight: 1.5, arrangement: accompanied, voices: [singing, singing_vocoded, belting], clips: 400, loudspeaker: 0.3}
  real_crowds: {kind: crowd, weight: 0.5, lasting_weight: 1, labels: [crowd, babble], speed: [0.8, 1.3], snr_db: [-3, 18]}
  real_children: {kind: children, weight: 0.2, lasting_weight: 0.6, labels: children, speed: [0.8, 1.25], snr_db: [-3, 18], bend_octaves: 0.08}

  # Other real sounds.
  music: {kind: music, weight: 2.5, lasting_weight: 1.5, labels: music, speed: [0.7, 1.4], loudspeaker: 0.3}
  animals: {kind: background, weight: 2.5, lasting_weight: 0.5, labels: animal, speed: [0.75, 1.35], bend_octaves: 0.1, strain: 0.05}
  animals_imitated: {kind: background, weight: 0.5, labels: animal, style: imitation, clips: 500, speed: [0.8, 1.3]}
  chimes: {kind: machine, weight: 2.5, lasting_weight: 0.5, labels: [chime, siren], speed: [0.6, 1.6], loudspeaker: 0.4}
  squeals: {kind: machine, weight: 2.5, lasting_weight: 1.2, labels: squeal, speed: [0.5, 1.6], strain: 0.1}
  machinery: {kind: background, weight: 3.5, lasting_weight: 1, labels: [door, compressor, motor, other, departure, arrival], speed: [0.6, 1.7]}

  # Other synthetic sounds.
  drones: {kind: machine, weight: 0.5, labels: [scream, unsure, shout], style: drone, clips: 1200, speed: [0.8, 1.25], loudspeaker: 0.2}
  frozen_cries: {kind: machine, weight: 1.5, lasting_weight: 0.4, labels: [scream, shout], style: frozen, clips: 1500, speed: [0.8, 1.25]}
  buzzers: {kind: machine, weight: 3, lasting_weight: 0.4, synthesiser: buzzer, clips: 3000, speed: [0.8, 1.25], loudspeaker: 0.3}
  jingles: {kind: machine, weight: 2, lasting_weight: 0.2, synthesiser: jingle, clips: 1200, speed: [0.8, 1.25], loudspeaker: 0.5}
  instruments: {kind: music, weight: 1.2, lasting_weight: 0.7, synthesiser: instrument, clips: 700, speed: [0.8, 1.25]}
  sirens: {kind: machine, weight: 1.2, lasting_weight: 0.3, synthesiser: siren, clips: 400, speed: [0.8, 1.25], bend_octaves: 0.1}
  synthetic_squeals: {kind: machine, weight: 1.8, lasting_weight: 0.8, synthesiser: squeal, clips: 2000, speed: [0.8, 1.25], strain: 0.15}
  screeches: {kind: machine, weight: 3, lasting_weight: 0.8, synthesiser: screech, clips: 2500, speed: [0.8, 1.25]}
  whines: {kind: machine, weight: 1.8, lasting_weight: 0.5, synthesiser: whine, clips: 1000, speed: [0.8, 1.25], snr_db: [-6, 20], strain: 0.1}
  chirps: {kind: background, weight: 1.5, lasting_weight: 0.5, synthesiser: chirps, clips: 1500, speed: [0.8, 1.25]}
  bells: {kind: machine, weight: 0.8, synthesiser: bell, clips: 400, speed: [0.8, 1.25]}
  air: {kind: background, weight: 0.5, synthesiser: air_release, clips: 200, speed: [0.7, 1.3]}
  knocks: {kind: background, weight: 0.5, synthesiser: knock, clips: 200, speed: [0.7, 1.3]}
  doors: {kind: background, weight: 0.8, synthesiser: door, clips: 300, speed: [0.7, 1.3]}
  pumps: {kind: background, weight: 0.6, synthesiser: pump, clips: 300, speed: [0.7, 1.3]}
