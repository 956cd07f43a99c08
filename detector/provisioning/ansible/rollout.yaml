# Installs or upgrades the fleet. `shout-detector provision` writes this file, and docs/integrating.md describes it.
#
#   ansible-playbook -i DIRECTORY/inventory.yaml DIRECTORY/rollout.yaml -e bundle=BUNDLE_DIRECTORY
#
# rollout_host.pyz runs each step on the machine. Its exit status is 0 (done), 1 (failed), 3 (not done),
# or 4 (failed, with nothing to roll back to).

- name: Compare each machine with its files
  hosts: all
  <<: &play_options
    gather_facts: false
    ignore_unreachable: true
    become: "{{ test_root is undefined }}"
    environment:
      ROLLOUT_REQUEST: "{{ request | default({}) | to_json }}"
      ROLLOUT_PLAN: "{{ preparation.stdout_lines[-1] | default('') }}"
    module_defaults:
      ansible.builtin.script: {executable: "{{ ansible_python_interpreter }}"}
  tasks:
    - name: Reject check mode
      ansible.builtin.fail: {msg: "--check is not supported; try a change on one train with --limit 'TRAIN/*'"}
      when: ansible_check_mode
      run_once: true

    - name: Read the checksums
      vars:
        settings_path: "{{ playbook_dir }}/{{ source_directory }}"
        has_bundle: "{{ bundle is defined and 'brokers' not in group_names }}"
        bundle_path: "{{ (bundle | expanduser | realpath) ~ ('/dashboard' if machine.role == 'dashboard' else '') }}"
      ansible.builtin.set_fact:
        source_paths: {settings: "{{ settings_path }}", bundle: "{{ bundle_path if has_bundle else '' }}"}
        request:
          machine: "{{ machine }}"
          run_id: "{{ now(utc=true).isoformat() }}"
          root: "{{ (test_root | realpath) ~ '/' ~ inventory_hostname if test_root is defined else '' }}"
          health_timeout_s: "{{ health_timeout_s | float }}"
          stable_duration_s: "{{ stable_duration_s | float }}"
          settings: "{{ lookup('pipe', 'cd ' ~ settings_path | quote ~ ' && find -L . -type f -exec sha256sum {} +') }}"
          bundle: "{{ lookup('file', bundle_path ~ '/SHA256SUMS') if has_bundle else '' }}"
      any_errors_fatal: true  # otherwise a wrong `bundle` would update the brokers without their clients

    - name: List the files that the machine lacks
      ansible.builtin.script: {cmd: rollout_host.pyz inspect}
      register: inspection
      changed_when: false
      failed_when: false

    - name: Make batches of the control room, then one train, then trains_per_batch trains
      vars:
        units: >-
          {{ ansible_play_hosts | map('extract', hostvars) | selectattr('inspection.rc', 'defined')
             | selectattr('inspection.rc', 'eq', 0) | groupby('unit_index') | map('last')
             | map('map', attribute='inventory_hostname') }}
      ansible.builtin.set_fact:
        batches: "{{ units[:2] + units[2:] | batch([trains_per_batch | int, 1] | max) | map('flatten') }}"
      run_once: true
      delegate_to: localhost
      delegate_facts: true

- name: Update a batch
  hosts: "{{ hostvars.localhost.batches | default([]) | flatten or '!all' }}"
  serial: "{{ hostvars.localhost.batches | default([]) | map('length') }}"
  <<: *play_options
  vars:
    batch: "{{ ansible_play_batch | map('extract', hostvars) }}"
    unit: "{{ batch | selectattr('unit_index', 'eq', unit_index) }}"
    is_batch_prepared: "{{ 1 not in batch | map(attribute='preparation.rc', default=0) }}"
    is_ready: "{{ is_batch_prepared and preparation.rc | default(3) == 0 }}"
    has_broker_failed: "{{ 1 in unit | map(attribute='broker_update.rc', default=0) }}"
  tasks:
    - name: Copy the files
      vars:
        kind: "{{ 'settings' if item in request.settings.splitlines() else 'bundle' }}"
      ansible.builtin.copy:
        src: "{{ source_paths[kind] }}/{{ item[66:] }}"
        dest: "{{ request.root }}/var/lib/shout-rollout/{{ machine.role }}/cache/{{ item[:64] }}"
        mode: "0600"
      # A machine can request only its own files.
      loop: "{{ (request.settings ~ '\n' ~ request.bundle).splitlines() | select | intersect(inspection.stdout_lines) }}"
      loop_control: {label: "{{ item[66:] }}", break_when: [transfer is unreachable]}
      register: transfer
      diff: false
      ignore_errors: true  # the next step reports an incomplete transfer

    - name: Unpack the release, check the settings, and record the health
      ansible.builtin.script: {cmd: rollout_host.pyz prepare}
      register: preparation
      changed_when: false
      failed_when: false

    - name: Update the brokers
      ansible.builtin.script: {cmd: rollout_host.pyz activate}
      when: is_ready and 'brokers' in group_names
      register: broker_update
      changed_when: "'unchanged' not in broker_update.stdout | default('')"
      failed_when: false

    - name: Update their clients
      ansible.builtin.script: {cmd: rollout_host.pyz activate}
      when: is_ready and 'brokers' not in group_names and not has_broker_failed
      register: client_update
      changed_when: "'unchanged' not in client_update.stdout | default('')"
      failed_when: false

    - name: Roll back each train that has a failure
      ansible.builtin.script: {cmd: rollout_host.pyz roll_back}
      when:
        - broker_update is changed or client_update is changed
        - "'Rolled back' not in broker_update.stdout | default('') ~ client_update.stdout | default('')"
        - has_broker_failed or 1 in unit | map(attribute='client_update.rc', default=0)
      register: rollback
      failed_when: false

    - name: Stop after a failure
      ansible.builtin.meta: end_play
      when: >-
        not is_batch_prepared or 1 in batch | map(attribute='broker_update.rc', default=0)
        or batch | map(attribute='client_update.rc', default=0) | intersect([1, 4]) | length > 0

- name: Report
  hosts: all
  gather_facts: false
  tasks:
    - name: List the machines that are not done
      vars:
        results: >-
          {{ [inspection, preparation | default(none), broker_update | default(none), client_update | default(none),
              rollback | default(none)] | select | reject('skipped') }}
        messages: >-
          {% for result in results if result.rc | default(3) != 0 %}{{ result.stdout_lines[-1]
          | default(result.stderr_lines[-1]) | default(result.msg) | default('Interrupted.') }} {% endfor %}
      ansible.builtin.fail:
        msg: "{{ messages or 'Not updated, because the rollout stopped.' }}"
      # A machine is done if it has been inspected, prepared and updated, and nothing else.
      when: results | map(attribute='rc', default=3) != [0, 0, 0]
