package inventory

import (
	"testing"

	resourcev1 "k8s.io/api/resource/v1"
)

// BenchmarkOneChange takes one change in 10,000 devices from the driver's list to the agent's pools.
func BenchmarkOneChange(b *testing.B) {
	all := devices(10000)
	for i := range all {
		all[i].Attributes = map[resourcev1.QualifiedName]resourcev1.DeviceAttribute{
			"index": {IntValue: new(int64(i))}, "model": {StringValue: new("basic")}, "firmware": {VersionValue: new("1.2.3")},
		}
	}
	var server Server
	b.ReportAllocs()
	for b.Loop() {
		*all[0].Attributes["index"].IntValue--
		if err := server.Set(Split("pool", all)); err != nil {
			b.Fatal(err)
		}
		if _, err := Decode(server.latest); err != nil {
			b.Fatal(err)
		}
	}
}
