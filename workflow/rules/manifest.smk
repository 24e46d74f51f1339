checkpoint manifest:
    """Plan the byte ranges, and write a plan file for each part."""
    input:
        ancient(SESSION.get_inputs("manifest")),
    output:
        SESSION.get_record("manifest"),
    log:
        SESSION.get_log("manifest"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("manifest"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"


rule estimate:
    """Describe what the run would fetch, and whether it fits."""
    input:
        ancient(SESSION.get_inputs("estimate")),
    output:
        SESSION.get_record("estimate"),
    log:
        SESSION.get_log("estimate"),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        command=SESSION.get_command("estimate"),
    shell:
        "{params.command} --token {wildcards.token} --log {log:q}"
