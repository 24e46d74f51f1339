rule demo:
    """Write the model that a run with no source uses."""
    input:
        ancient(SESSION.get_inputs("demo")),
    output:
        SESSION.get_record("demo"),
    log:
        SESSION.get_log("demo"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("demo"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule index:
    """Pin a checkpoint to one commit, and save its config and weight map."""
    input:
        ancient(SESSION.get_inputs("index")),
    output:
        SESSION.get_record("index", "{side}"),
    log:
        SESSION.get_log("index", "{side}"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("index"),
    shell:
        "{params.command} {wildcards.side} --token {wildcards.token} --log {log:q}"


rule headers:
    """Read and check the header of every shard."""
    input:
        ancient(SESSION.get_inputs("headers")),
    output:
        SESSION.get_record("headers", "{side}"),
    log:
        SESSION.get_log("headers", "{side}"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("headers"),
    shell:
        "{params.command} {wildcards.side} --token {wildcards.token} --log {log:q}"
