# The recipe of shout-detector.onnx. docs/training.md explains each key, and README.md says how it was run.
format: 1
version: "2.1"
seed: 0
held_out_share: 0.03

# Chosen on the development corpus, after training the voice network.
# These biases and that of severity keep the scores on the scale of earlier models, so that stored thresholds still fit.
bias: {scream: 0.35, shout: 0.8, machine: 2, background: 2}
pooled_bias: {scream: 1.0, shout: 1.45, machine: 2, background: 2}
rule: {threshold: 0.926, release: 0.3, vote_s: 0.12, hold_s: 4.0, alarm_evidence_s: 4.2, alarm_threshold: 0.77}

voice:
  steps: 30000
  scenes_per_step: 7
  scenes: 120000
  learning_rate: 0.002
  weight_decay: 0.05
  channels: [16, 32, 48, 48]
  dense_units: 128
  lstm_units: 128
  bed_minutes: 80
  masked_share: 0.4
  band_shift: 0.5
  false_alarm_cost: 1

pooled:
  units: 96
  scenes_per_step: 4
  scenes: 30000
  weights: {
    screams: 10, full_screams: 5.5, panic: 4.5, scattered_panic: 0.7, acted_shouts: 6.5, shouts: 1.5, anger: 1,
    talk: 9, excited_talk: 7, announcements: 1.8, laughter: 5, murmurs: 1.5, coughs: 0.2, babies: 3, loud_babies: 0.8,
    singing: 1.5, real_crowds: 1, real_children: 0.1, music: 1.8, animals: 3, chimes: 1.5, real_sirens: 0.5, squeals: 3,
    everyday_sounds: 4, machinery: 1.5, high_voices: 0.3, child_voices: 0.1, babies_vocoded: 0.2, loud_laughter: 0.1,
    singing_vocoded: 0.1, laughing_groups: 0.3, parties: 0.3, markets: 0.3, playgrounds: 0.7, classrooms: 0.5, cheers: 0.5,
    chants: 0.1, buskers: 0.2, buzzers: 0.2, jingles: 0.1, instruments: 0.1, sirens: 0.2, synthetic_squeals: 0.2,
    screeches: 0.2, whines: 0.2, chirps: 0.2}

environment:
  steps: 1500
  rides_per_step: 12
  learning_rate: 0.004
  weight_decay: 0.1
  lstm_units: 64
  rides: 320

severity:
  steps: 600
  episodes_per_step: 32
  learning_rate: 0.004
  weight_decay: 0.1
  lstm_units: 48
  episodes: 2400
  false_alarm_cost: 2
  shouting_weight: 1
  bias: 0.2

sounds:
  # Real cries. The doubtful ones bring many more speakers.
  screams: {kind: scream, weight: 8, labels: scream, speed: [0.8, 1.3], snr_db: [-1, 26], strain: 0.15, bend_octaves: 0.12}
  full_screams: {kind: scream, weight: 8, labels: scream, sources: [tgstation, berklee, soundfxlibrary, soundmonster, freesound, freesound2, nonspeech7k, opengameart, oculus, openclonk, cdogs, cdda, ufoai, scratch], speed: [0.78, 1.3], snr_db: [-1, 26], strain: 0.15, bend_octaves: 0.12}
  game_cries: {kind: scream, weight: 2.5, labels: unsure, sources: [0ad, freedoom, haeldb, megaglest, nexuiz, oculus, openarena, opengameart, openrct2, qubodup, redeclipse, soldat, ufoai, wesnoth], speed: [1.0, 1.4], snr_db: [2, 26], trust: 0.5, strain: 0.3, bend_octaves: 0.2}
  outcries: {kind: scream, weight: 1.5, labels: unsure, sources: emogator, speed: [1.0, 1.4], snr_db: [2, 26], trust: 0.4, strain: 0.3, bend_octaves: 0.2}
  shouts: {kind: shout, weight: 6, labels: shout, sources: [kenney, sdap, nexuiz, cdda, freesound2, opengameart], speed: [0.85, 1.25], snr_db: [-3, 22], strain: 0.12, bend_octaves: 0.12}
  anger: {kind: shout, weight: 3, labels: shout, sources: emodb, speed: [0.95, 1.3], snr_db: [-2, 22], trust: 0.7, bend_octaves: 0.12}
  acted_shouts: {kind: shout, weight: 6, labels: shout, sources: [cremad, banglaser], speed: [0.95, 1.25], snr_db: [-2, 22], trust: 0.7, bend_octaves: 0.12}

  # Real voices, changed.
  screams_imitated: {kind: scream, weight: 1.2, labels: scream, style: imitation, clips: 500, speed: [0.85, 1.25], snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  screams_retuned: {kind: scream, weight: 1, labels: scream, style: retuned, clips: 450, speed: [0.9, 1.25], snr_db: [-1, 24], strain: 0.15, bend_octaves: 0.1}
  screams_from_cries: {kind: scream, weight: 1.5, labels: [scream, unsure, shout], style: scream, clips: 1200, snr_db: [-1, 24], strain: 0.1, bend_octaves: 0.1}
  shrieks: {kind: scream, weight: 1.4, labels: scream, style: shriek, clips: 1200, snr_db: [2, 26], strain: 0.05, bend_octaves: 0.05}
  shrieks_from_shouts: {kind: scream, weight: 0.4, labels: [shout, unsure], style: shriek, clips: 800, snr_db: [2, 26], strain: 0.05, bend_octaves: 0.05}
  roars: {kind: scream, weight: 1, labels: [scream, shout], style: roar, clips: 1000, snr_db: [2, 26], strain: 0.05, bend_octaves: 0.05}
  shouts_from_talk: {kind: shout, weight: 4, labels: [speech, announcement], style: shout, clips: 1800, snr_db: [-3, 22]}
  shouts_from_anger: {kind: shout, weight: 4.5, labels: shout, style: shout, clips: 1500, snr_db: [-3, 22]}
  shouts_from_cries: {kind: shout, weight: 1, labels: unsure, style: shout, clips: 600, snr_db: [-1, 24], strain: 0.1, bend_octaves: 0.1}
  talk_raised: {kind: shout, weight: 1, labels: [speech, announcement], style: raised, clips: 600, snr_db: [0, 24]}
  cries_raised: {kind: shout, weight: 2, labels: [unsure, shout], style: raised, clips: 1000, snr_db: [0, 24], strain: 0.1, bend_octaves: 0.1}

  # No recording behind them. The demo and the simulator sound like these.
  formant_screams: {kind: scream, weight: 0.6, synthesiser: syllables, style: scream, clips: 225}
  formant_shouts: {kind: shout, weight: 0.6, synthesiser: syllables, style: shout, clips: 225}
  formant_talk: {kind: speech, weight: 0.6, lasting_weight: 0.2, synthesiser: syllables, style: talk, clips: 150}

  # Harmless voices, also through each treatment, so that no treatment gives the class away.
  talk: {kind: speech, weight: 12, lasting_weight: 2, labels: speech, speed: [0.87, 1.2], snr_db: [-5, 22], loudspeaker: 0.12, bend_octaves: 0.08}
  excited_talk: {kind: speech, weight: 3.5, lasting_weight: 1.5, labels: excited, speed: [0.9, 1.1], snr_db: [3, 22], loudspeaker: 0.08, trust: 0.7, bend_octaves: 0.08}
  announcements: {kind: speech, weight: 3.5, lasting_weight: 1, labels: announcement, speed: [0.85, 1.2], loudspeaker: 0.8, bend_octaves: 0.08}
  talk_vocoded: {kind: speech, weight: 4, lasting_weight: 0.5, labels: [speech, announcement, excited], style: talk, clips: 1200, snr_db: [-5, 20], loudspeaker: 0.2}
  talk_retuned: {kind: speech, weight: 2, labels: [speech, announcement], style: retuned, clips: 450, snr_db: [-5, 20], loudspeaker: 0.2}
  murmurs: {kind: nonverbal, weight: 0.7, labels: murmur, snr_db: [-5, 15]}
  coughs: {kind: nonverbal, weight: 0.7, lasting_weight: 0.2, labels: cough, speed: [0.75, 1.3]}
  murmurs_imitated: {kind: nonverbal, weight: 0.3, labels: murmur, style: imitation, clips: 150}
  laughter: {kind: laughter, weight: 4, lasting_weight: 0.7, labels: laugh, speed: [0.88, 1.35], bend_octaves: 0.1}
  loud_laughter: {kind: laughter, weight: 1.2, lasting_weight: 0.7, labels: laugh, style: hearty, clips: 1000, bend_octaves: 0.08}
  babies: {kind: baby, weight: 3, lasting_weight: 3, labels: baby, speed: [0.82, 1.2], snr_db: [-3, 24], strain: 0.03, bend_octaves: 0.12}
  loud_babies: {kind: baby, weight: 2, lasting_weight: 2, labels: baby, sources: esc10, speed: [0.8, 1.2], snr_db: [-3, 24], strain: 0.04, bend_octaves: 0.15}
  babies_vocoded: {kind: baby, weight: 1.2, lasting_weight: 2, labels: baby, style: wail, clips: 900, snr_db: [-3, 24], bend_octaves: 0.08}
  loud_babies_vocoded: {kind: baby, weight: 0.4, lasting_weight: 1, labels: baby, sources: esc10, style: wail, clips: 250, snr_db: [-3, 24], bend_octaves: 0.08}
  singing: {kind: song, weight: 1.8, lasting_weight: 1, labels: sing, speed: [0.75, 1.35], loudspeaker: 0.15}
  singing_vocoded: {kind: song, weight: 1.5, lasting_weight: 2, labels: [speech, excited], style: song, clips: 1000, loudspeaker: 0.15}
  child_voices: {kind: children, weight: 0.3, lasting_weight: 0.7, labels: [speech, excited, laugh], style: child, clips: 1200, trust: 0.7}
  high_voices: {kind: children, weight: 1.5, lasting_weight: 0.7, labels: [excited, laugh, speech], speed: [1.2, 1.6], trust: 0.8, bend_octaves: 0.1}
  child_squeals: {kind: children, weight: 0, labels: [scream, shout], style: child, clips: 400, speed: [1.0, 1.5]}

  # Groups.
  laughing_fits: {kind: laughter, weight: 0.7, lasting_weight: 1, arrangement: fit, voices: [laughter, loud_laughter], clips: 250}
  laughing_groups: {kind: laughter, weight: 0.5, lasting_weight: 1.2, arrangement: chatter, voices: [laughter, loud_laughter], clips: 150}
  parties: {kind: crowd, weight: 0.3, lasting_weight: 1.5, arrangement: chatter, voices: [talk, excited_talk, excited_talk, laughter, loud_laughter], clips: 200, snr_db: [-3, 18]}
  markets: {kind: crowd, weight: 0.1, lasting_weight: 1, arrangement: chatter, voices: [talk, talk, talk, talk, announcements, excited_talk, excited_talk, child_voices, shouts_from_talk], clips: 250, snr_db: [-3, 18]}
  playgrounds: {kind: children, weight: 0.4, lasting_weight: 2, arrangement: chatter, voices: [child_voices, child_voices, child_voices, child_squeals], clips: 300, snr_db: [-3, 18], speed: [0.9, 1.2]}
  classrooms: {kind: children, weight: 0.4, lasting_weight: 1.5, arrangement: chatter, voices: [child_voices, child_voices, high_voices], clips: 200, snr_db: [-3, 18], speed: [0.9, 1.15]}
  cheers: {kind: crowd, weight: 0.3, lasting_weight: 0.7, arrangement: cheer, voices: [shouts_from_talk, acted_shouts, excited_talk, child_voices, loud_laughter], clips: 100, snr_db: [-3, 18]}
  chants: {kind: crowd, weight: 0.1, lasting_weight: 0.4, arrangement: chant, voices: [shouts_from_talk, excited_talk, singing_vocoded], clips: 75, snr_db: [-3, 18]}
  buskers: {kind: song, weight: 0.4, lasting_weight: 1.5, arrangement: accompanied, voices: [singing, singing_vocoded], clips: 200, loudspeaker: 0.3}
  panic: {kind: scream, weight: 2, arrangement: panic, voices: [screams, screams, screams, full_screams, full_screams, game_cries], clips: 800, snr_db: [5, 26], speed: [0.8, 1.2]}
  scattered_panic: {kind: scream, weight: 1, arrangement: chatter, voices: [screams, full_screams, full_screams, shrieks], clips: 150, snr_db: [5, 26], speed: [0.85, 1.2]}
  real_crowds: {kind: crowd, weight: 1, lasting_weight: 1, labels: [crowd, babble], speed: [0.8, 1.3], snr_db: [-3, 18]}
  real_children: {kind: children, weight: 0.2, lasting_weight: 0.6, labels: children, speed: [0.8, 1.25], snr_db: [-3, 18], bend_octaves: 0.08}

  # Other real sounds.
  music: {kind: music, weight: 3.5, lasting_weight: 1.5, labels: music, speed: [0.6, 1.7], loudspeaker: 0.3, bend_octaves: 0.05}
  animals: {kind: background, weight: 4, lasting_weight: 1, labels: animal, speed: [0.6, 1.6], bend_octaves: 0.1, strain: 0.05}
  animals_imitated: {kind: background, weight: 0.5, labels: animal, style: imitation, clips: 250, speed: [0.8, 1.3]}
  chimes: {kind: machine, weight: 2, lasting_weight: 0.5, labels: [chime, siren], speed: [0.6, 1.6], loudspeaker: 0.4}
  real_sirens: {kind: machine, weight: 1.2, lasting_weight: 0.5, labels: siren, speed: [0.55, 1.8], loudspeaker: 0.3}
  squeals: {kind: machine, weight: 4, lasting_weight: 1.2, labels: squeal, speed: [0.45, 2.0], strain: 0.1, bend_octaves: 0.05}
  machinery: {kind: background, weight: 3.5, lasting_weight: 1, labels: [door, compressor, motor, other, departure, arrival], speed: [0.6, 1.7]}
  everyday_sounds: {kind: background, weight: 3.5, lasting_weight: 1.5, labels: [other, street, vehicle], speed: [0.55, 1.8], bend_octaves: 0.05}

  # Other synthetic sounds.
  buzzers: {kind: machine, weight: 3, lasting_weight: 0.4, synthesiser: buzzer, clips: 1500, speed: [0.8, 1.25], loudspeaker: 0.3}
  jingles: {kind: machine, weight: 2, lasting_weight: 0.2, synthesiser: jingle, clips: 600, speed: [0.8, 1.25], loudspeaker: 0.5}
  instruments: {kind: music, weight: 1.2, lasting_weight: 0.7, synthesiser: instrument, clips: 350, speed: [0.8, 1.25]}
  sirens: {kind: machine, weight: 1.2, lasting_weight: 0.3, synthesiser: siren, clips: 200, speed: [0.8, 1.25], bend_octaves: 0.1}
  synthetic_squeals: {kind: machine, weight: 1.8, lasting_weight: 0.8, synthesiser: squeal, clips: 1000, speed: [0.8, 1.25], strain: 0.15}
  screeches: {kind: machine, weight: 3, lasting_weight: 0.8, synthesiser: screech, clips: 1250, speed: [0.8, 1.25]}
  whines: {kind: machine, weight: 1.8, lasting_weight: 0.5, synthesiser: whine, clips: 500, speed: [0.8, 1.25], snr_db: [-6, 20], strain: 0.1}
  chirps: {kind: background, weight: 1.5, lasting_weight: 0.5, synthesiser: chirps, clips: 750, speed: [0.8, 1.25]}
  bells: {kind: machine, weight: 0.8, synthesiser: bell, clips: 200, speed: [0.8, 1.25]}
  air: {kind: background, weight: 0.5, synthesiser: air_release, clips: 100, speed: [0.7, 1.3]}
  knocks: {kind: background, weight: 0.5, synthesiser: knock, clips: 100, speed: [0.7, 1.3]}
  doors: {kind: background, weight: 0.8, synthesiser: door, clips: 150, speed: [0.7, 1.3]}
  pumps: {kind: background, weight: 0.6, synthesiser: pump, clips: 150, speed: [0.7, 1.3]}
