rule select:
    """Turn the assignment into (layer, expert) pairs."""
    input:
        ancient(SESSION.get_inputs("select")),
    output:
        SESSION.get_record("select"),
    log:
        SESSION.get_log("select"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("select_experts"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
