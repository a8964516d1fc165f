"""The bytes of each kind of record, which later releases must go on reading."""

from evenhand.master.core.stored import decode_state, encode

RECORDS = {
    "cluster": '{"version":3,"id":"c","term":7,"secret":"0aff","authority":"PEM","missed":[1.5,2.5]}',
    "role/eng/ml": '{"weight":2.5,"guarantee":{"cpus":1000},"limit":{"gpus":0},'
    '"member_limit":{"cpus":500},"default_time_limit":60.0,"max_time_limit":90.5}',
    "token/ann": '{"kind":"user","roles":["eng"],"user":"ann","agent_id":"","sha256":"ab","created_at":3.5}',
    "framework/plain": '{"name":"f","roles":["*"],"failover":60.0,"min_offer":null,'
    '"owner":"ann","created_at":3.5,"instance":"","deadline":null,"ends_with_token":false}',
    "framework/full": '{"name":"f","roles":["a","b"],"failover":0.5,"min_offer":[{"cpus":10}],'
    '"endpoint":{"service":"shop.v1.Orders","address":"shop.example:443",'
    '"certificate":"-----BEGIN CERTIFICATE-----\\nAAAA\\n-----END CERTIFICATE-----"},'
    '"owner":"ann","created_at":3.5,"instance":"i","deadline":9.5,"ends_with_token":true}',
    "agent/a1": '{"hostname":"h","resources":{"scalars":{"cpus":1000},"ranges":{"ports":[[1,2],[5,5]]},'
    '"sets":{"disks":["a","b"]},"reserved":{"eng":{"scalars":{"mem":1000}}}},"attributes":{"rack":"01"},'
    '"key_sha256":"cd","reborn_at":0.0,"drain_deadline":8.5,"unreachable":true}',
    "agent/a3": '{"hostname":"h","resources":{"scalars":{"gpus":1000}},"attributes":{},"key_sha256":"cd",'
    '"reborn_at":0.0,"drain_deadline":"never","unreachable":false,"drain_reason":"fans",'
    '"gpus":[{"id":"0","uuid":"GPU-a","model":"T4","memory_mib":15360}]}',
    "disabled-gpus/a3": '{"disabled":[{"id":"0","uuid":"GPU-a","set_aside":false,"reason":"ECC"}]}',
    "kill/t-1": '{"agent_id":"a1","grace":5.0}',
    "shard/quick": '{"position":0,"roles":["eng"],"frameworks":["f"],"utilization":[0.0,0.5],'
    '"prefer_warm":true,"min_agents":1,"max_agents":null,"mode":"soft"}',
    "shard-version/quick": '{"version":4}',
    "place/a1": '{"shard":"quick","since":6.5}',
    "removed-framework/f": '{"time":4.5,"why":"tore itself down","key_sha256":""}',
    "removed-agent/a2": '{"time":4.5,"why":"the agent was shut down","key_sha256":"ef"}',
    "usage/eng/ml ann lee": '{"at":9.5,"usage":{"cpus":0.25},"recent":{"cpus":3.5}}',
}
TABLES = {
    "role": "roles",
    "token": "tokens",
    "framework": "frameworks",
    "agent": "agents",
    "disabled-gpus": "gpus",
    "kill": "kills",
    "shard": "shards",
    "shard-version": "shard_versions",
    "place": "places",
    "removed-framework": "removed_frameworks",
    "removed-agent": "removed_agents",
    "usage": "usage",
}


def test_each_kind_of_record_is_written_as_it_was_read():
    records = {key: text.encode() for key, text in RECORDS.items()}
    state = decode_state(records)
    written = {
        f"{kind}/{name}": value for kind, table in TABLES.items() for name, value in getattr(state, table).items()
    }
    assert {key: encode(value) for key, value in {"cluster": state.cluster, **written}.items()} == records
