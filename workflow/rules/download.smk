rule download:
    """Fetch one part's experts into the store, and link them into experts/."""
    input:
        ancient(SESSION.get_inputs("download")),
    output:
        SESSION.get_record("download", "{part}"),
    log:
        SESSION.get_log("download", "{part}"),
    conda:
        ENVIRONMENT
    threads: 0
    resources:
        fetchers=1,
        connections=SESSION.get_job_connections,
        cpus_per_task=2,
        mem_mb=1000,
        runtime=240,
    params:
        command=SESSION.get_command("download"),
    shell:
        "{params.command} {wildcards.part} --token {wildcards.token} --log {log:q}"
        " --connections {resources.connections}"


rule gather_experts:
    """Make experts/ a checkpoint of exactly the selection."""
    input:
        ancient(SESSION.get_inputs("gather_experts")),
    output:
        SESSION.get_record("gather_experts"),
    log:
        SESSION.get_log("gather_experts"),
    localrule: True
    conda:
        ENVIRONMENT
    threads: 0
    params:
        command=SESSION.get_command("gather_experts"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule trim_store:
    """Keep the entries that no results need under `store_size`."""
    input:
        ancient(SESSION.get_inputs("trim_store")),
    output:
        SESSION.get_record("trim_store"),
    log:
        SESSION.get_log("trim_store"),
    localrule: True
    conda:
        ENVIRONMENT
    threads: 0
    params:
        command=SESSION.get_command("trim_store"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule save_regions:
    """Save each entry of the manifest whole."""
    input:
        ancient(SESSION.get_inputs("save_regions")),
    output:
        SESSION.get_record("save_regions"),
    log:
        SESSION.get_log("save_regions"),
    conda:
        ENVIRONMENT
    threads: 0
    resources:
        fetchers=1,
        cpus_per_task=2,
        mem_mb=2000,
        runtime=1440,
    params:
        command=SESSION.get_command("save_regions"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
