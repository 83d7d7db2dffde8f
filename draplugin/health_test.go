package draplugin

import (
	"math"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	healthv1 "k8s.io/kubelet/pkg/apis/dra-health/v1"
	healthv1alpha1 "k8s.io/kubelet/pkg/apis/dra-health/v1alpha1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func report(device string, health healthv1.HealthStatus, timeout int64) *healthv1.DeviceHealth {
	return &healthv1.DeviceHealth{Device: &healthv1.DeviceIdentifier{PoolName: "pool", DeviceName: device}, Health: health, HealthCheckTimeoutSeconds: timeout}
}

// flakyHealth ends each stream after one report, which is Healthy only the first time.
type flakyHealth struct {
	healthv1.UnimplementedDRAResourceHealthServer
	streams atomic.Int32
}

func (s *flakyHealth) NodeWatchResources(_ *healthv1.NodeWatchResourcesRequest, stream healthv1.DRAResourceHealth_NodeWatchResourcesServer) error {
	device := report("a", healthv1.HealthStatus_HEALTHY, 0)
	if s.streams.Add(1) > 1 {
		device.Health, device.Message = healthv1.HealthStatus_UNHEALTHY, "hot"
	}
	return stream.Send(&healthv1.NodeWatchResourcesResponse{Devices: []*healthv1.DeviceHealth{device}})
}

func TestHealthStreamOfEitherVersionIsReopened(t *testing.T) {
	for version, add := range map[string]func(grpc.ServiceRegistrar){
		healthv1.DRAResourceHealthService: func(s grpc.ServiceRegistrar) { healthv1.RegisterDRAResourceHealthServer(s, &flakyHealth{}) },
		healthv1alpha1.DRAResourceHealthService: func(s grpc.ServiceRegistrar) {
			healthv1alpha1.RegisterDRAResourceHealthServer(s, healthv1.V1ServerWrapper{Server: &flakyHealth{}})
		},
	} {
		r := newRig(t)
		r.publisher = nil
		r.OnChange(func(driver string) {
			if health, ok := r.Health(driver, "pool", "a"); ok && health.Message != nil {
				r.calls <- string(health.Health) + " " + *health.Message
			}
		})
		r.serve("dra.sock", add)
		r.register("dra.sock", 0, version)
		r.expect("Unhealthy hot")
	}
}

func TestReportsTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, err := New("node", Options{})
		check.Must(t, err)
		var changes atomic.Int32
		r.OnChange(func(string) { changes.Add(1) })
		after := func(d time.Duration, wantChanges int32, known string) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			for _, device := range []string{"a", "b", "c"} {
				health, ok := r.Health(driverName, "pool", device)
				if ok != strings.Contains(known, device) || ok == (health.Health == v1.ResourceHealthStatusUnknown) {
					t.Errorf("device %s is %s, reported: %v; want reports on %s", device, health.Health, ok, known)
				}
			}
			if n := changes.Swap(0); n != wantChanges {
				t.Errorf("%d changes were announced, want %d", n, wantChanges)
			}
		}
		const healthy = healthv1.HealthStatus_HEALTHY
		r.health.update(driverName, []*healthv1.DeviceHealth{report("a", healthy, -1), report("b", healthy, 5), report("c", healthy, math.MaxInt64)})
		after(4*time.Second, 1, "abc")
		after(time.Second, 1, "ac")
		r.health.update(driverName, []*healthv1.DeviceHealth{report("a", healthy, 0)})
		after(29*time.Second, 0, "ac")
		after(time.Second, 1, "c")
	})
}

func TestReportsThatCameOneByOneTimeOutTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, err := New("node", Options{})
		check.Must(t, err)
		for i := range 1000 {
			r.health.update(driverName, []*healthv1.DeviceHealth{report(strconv.Itoa(i), healthv1.HealthStatus_HEALTHY, 0)})
			time.Sleep(time.Millisecond)
		}
		var changes atomic.Int32
		r.OnChange(func(string) { changes.Add(1) })
		time.Sleep(31 * time.Second)
		if _, ok := r.Health(driverName, "pool", "999"); ok || changes.Load() != 2 {
			t.Errorf("after %d changes, want 2, the last report is current: %v", changes.Load(), ok)
		}
	})
}

func TestLongMessageFitsAStatus(t *testing.T) {
	if got := shorten(strings.Repeat("é", 600)); len(got) > 1024 || !utf8.ValidString(got) || !strings.HasSuffix(got, "é...") {
		t.Errorf("got %d bytes, ending in %q", len(got), got[len(got)-6:])
	}
}
