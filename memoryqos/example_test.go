package memoryqos_test

import (
	"context"
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/memoryqos"
)

// dryRun has the paths of Files, and prints what that would write.
type dryRun struct{ memoryqos.Files }

func (dryRun) IsV2() bool { return true }

func (dryRun) SetMemoryQoS(_ context.Context, path string, values nodekit.MemoryQoS) error {
	fmt.Printf("%-27s min %3dMi  low %3dMi\n", path, values.Min>>20, values.Low>>20)
	return nil
}

// These are the calls that package pod/lifecycle makes of its hooks.
func Example() {
	policy := memoryqos.Policy{Reservation: memoryqos.TieredReservation, ThrottlingFactor: 0.75}
	manager, err := memoryqos.New(policy, dryRun{}, memoryqos.Options{})
	if err != nil {
		log.Fatal(err)
	}
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{UID: "1234"},
		Spec: v1.PodSpec{Containers: []v1.Container{{Name: "web", Resources: v1.ResourceRequirements{
			Requests: v1.ResourceList{v1.ResourceMemory: resource.MustParse("256Mi")},
			Limits:   v1.ResourceList{v1.ResourceMemory: resource.MustParse("512Mi")},
		}}}},
	}
	ctx := context.Background()
	if err := manager.PreparePod(ctx, nodekit.PodArgs{Pod: pod}); err != nil {
		log.Fatal(err)
	}
	values := nodekit.CgroupValues{Unified: map[string]string{}}
	if err := manager.ConfigureCgroup(ctx, nodekit.CgroupArgs{Pod: pod, Container: &pod.Spec.Containers[0], Values: &values}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(values.Unified)
	// Output:
	// /kubepods                   min 256Mi  low 256Mi
	// /kubepods/besteffort        min   0Mi  low   0Mi
	// /kubepods/burstable         min   0Mi  low 256Mi
	// /kubepods/burstable/pod1234 min   0Mi  low 256Mi
	// map[memory.high:469762048 memory.low:268435456 memory.min:0]
}
