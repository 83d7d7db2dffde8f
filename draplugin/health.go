package draplugin

import (
	"context"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	healthv1 "k8s.io/kubelet/pkg/apis/dra-health/v1"
)

const (
	defaultHealthTimeout = 30 * time.Second
	// maxHealthTimeout keeps a driver's "for ever" from overflowing a Duration.
	maxHealthTimeout = 10 * 365 * 24 * time.Hour
	maxHealthMessage = 1024
	// minSweepGap has reports that time out one by one share a sweep, and one wake of the pods.
	minSweepGap = time.Second
)

// Health returns what a driver last reported of a device, and leaves the
// ResourceID empty. If it has not reported on the device within the device's
// timeout, 30 s by default, the health is Unknown and ok is false.
func (r *Registry) Health(driver, pool, device string) (health v1.ResourceHealth, ok bool) {
	report, ok := r.health.get(driver, deviceID{pool, device})
	if !ok {
		return v1.ResourceHealth{Health: v1.ResourceHealthStatusUnknown}, false
	}
	health.Health = report.status
	if report.message != "" {
		health.Message = &report.message
	}
	return health, true
}

func (r *Registry) followHealth(ctx context.Context, in *instance) {
	if in.health == nil {
		return
	}
	unimplemented := stream[healthv1.NodeWatchResourcesResponse]{
		name: "health",
		open: func(ctx context.Context) (grpc.ServerStreamingClient[healthv1.NodeWatchResourcesResponse], error) {
			return in.health.NodeWatchResources(ctx, &healthv1.NodeWatchResourcesRequest{}, grpc.MaxCallRecvMsgSize(16<<20))
		},
		receive: func(message *healthv1.NodeWatchResourcesResponse) {
			r.health.update(in.plugin.Name, message.GetDevices())
		},
	}.follow(ctx)
	if unimplemented {
		in.health = nil
	}
}

// healthTable has the reports that have not timed out. They outlast a driver's
// connection, so that a quick restart or an upgrade changes no pod's status.
type healthTable struct {
	changed func(driver string)

	mu      sync.Mutex
	drivers map[string]*driverHealth
}

type driverHealth struct {
	devices map[deviceID]healthReport
	// sweep fires at sweepAt, when a report may have timed out.
	sweep   *time.Timer
	sweepAt time.Time
}

type deviceID struct{ pool, name string }

type healthReport struct {
	status  v1.ResourceHealthStatus
	message string
	expires time.Time
}

func (t *healthTable) get(driver string, id deviceID) (report healthReport, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if d := t.drivers[driver]; d != nil {
		report, ok = d.devices[id]
	}
	return report, ok
}

// update adds reports. Its cost doesn't depend on the driver's other devices.
func (t *healthTable) update(driver string, reports []*healthv1.DeviceHealth) {
	changed, now := false, time.Now()
	t.mu.Lock()
	for _, r := range reports {
		d := t.drivers[driver]
		if d == nil {
			d = &driverHealth{devices: map[deviceID]healthReport{}}
			t.drivers[driver] = d
		}
		id, report := deviceID{r.GetDevice().GetPoolName(), r.GetDevice().GetDeviceName()}, newHealthReport(r, now)
		old := d.devices[id]
		changed = changed || old.status != report.status || old.message != report.message
		d.devices[id] = report
		t.sweepBy(driver, d, report.expires)
	}
	t.mu.Unlock()
	if changed {
		t.changed(driver)
	}
}

// sweepBy has the driver's reports swept no later than then. The caller holds the lock.
func (t *healthTable) sweepBy(driver string, d *driverHealth, when time.Time) {
	switch {
	case d.sweep == nil:
		d.sweepAt, d.sweep = when, time.AfterFunc(time.Until(when), func() { t.sweep(driver) })
	case when.Before(d.sweepAt):
		d.sweepAt = when
		d.sweep.Reset(time.Until(when))
	}
}

// sweep drops the reports that have timed out.
func (t *healthTable) sweep(driver string) {
	changed, now := false, time.Now()
	t.mu.Lock()
	if d := t.drivers[driver]; d != nil {
		d.sweep.Stop()
		d.sweep = nil
		next := now.Add(maxHealthTimeout)
		for id, report := range d.devices {
			if !report.expires.After(now) {
				delete(d.devices, id)
				changed = true
			} else if report.expires.Before(next) {
				next = report.expires
			}
		}
		if len(d.devices) == 0 {
			delete(t.drivers, driver)
		} else {
			t.sweepBy(driver, d, now.Add(max(next.Sub(now), minSweepGap)))
		}
	}
	t.mu.Unlock()
	if changed {
		t.changed(driver)
	}
}

func newHealthReport(r *healthv1.DeviceHealth, now time.Time) healthReport {
	report := healthReport{status: v1.ResourceHealthStatusUnknown, message: shorten(r.GetMessage()), expires: now.Add(defaultHealthTimeout)}
	switch r.GetHealth() {
	case healthv1.HealthStatus_HEALTHY:
		report.status = v1.ResourceHealthStatusHealthy
	case healthv1.HealthStatus_UNHEALTHY:
		report.status = v1.ResourceHealthStatusUnhealthy
	}
	if seconds := r.GetHealthCheckTimeoutSeconds(); seconds > 0 {
		report.expires = now.Add(time.Duration(min(seconds, int64(maxHealthTimeout/time.Second))) * time.Second)
	}
	return report
}

// shorten fits a message into a pod's status, without splitting a character.
func shorten(message string) string {
	if len(message) <= maxHealthMessage {
		return message
	}
	return strings.ToValidUTF8(message[:maxHealthMessage-len("...")], "") + "..."
}
