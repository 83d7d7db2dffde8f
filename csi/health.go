package csi

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	csiapi "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/go-logr/logr"
	"google.golang.org/grpc/codes"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/internal/background"
	"github.com/nodekit/nodekit/internal/backoff"
	"github.com/nodekit/nodekit/internal/event"
)

const getHealth step = "NodeGetVolumeHealth"

// The API's limits. One condition beyond them would have a whole status refused.
const (
	maxConditions    = 16
	maxMessageLength = 1024
)

const maxReasonLength = 256

var validReason = regexp.MustCompile(`^[A-Za-z][A-Za-z0-9]*$`)

var healthStatuses = map[csiapi.VolumeHealthErrorType]v1.VolumeHealthStatusType{
	csiapi.VolumeHealthErrorType_DEGRADED:     v1.VolumeHealthDegraded,
	csiapi.VolumeHealthErrorType_INACCESSIBLE: v1.VolumeHealthInaccessible,
	csiapi.VolumeHealthErrorType_DATA_LOSS:    v1.VolumeHealthDataLoss,
}

// AmendStatus implements [nodekit.StatusAmender]. It lists the volumes that have an adverse
// condition, until the pod has ended. After a restart, each stays as it was until its driver answers.
func (m *Manager) AmendStatus(args nodekit.StatusArgs) {
	if !m.opts.VolumeHealth || args.Status.Phase == v1.PodSucceeded || args.Status.Phase == v1.PodFailed {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, volume := range args.Pod.Spec.Volumes {
		if health := m.healthOf(args.Pod, volume.Name); len(health.HealthConditions) > 0 {
			health.Name = volume.Name
			args.Status.VolumeHealth = append(args.Status.VolumeHealth, health)
		}
	}
}

// AbnormalClaims has each claim whose driver has told of its volume's health, and whether any
// pod's use of it has an adverse condition. It calls no driver.
func (m *Manager) AbnormalClaims() map[types.NamespacedName]bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	abnormal := map[types.NamespacedName]bool{}
	for _, v := range m.volumes {
		for _, p := range v.publications {
			if p.health != nil && p.source.claim.Name != "" {
				abnormal[p.source.claim] = abnormal[p.source.claim] || len(p.health.HealthConditions) > 0
			}
		}
	}
	return abnormal
}

// healthOf returns what is known of a volume, by its name in the pod's spec. The caller holds the lock.
func (m *Manager) healthOf(pod *v1.Pod, name string) v1.PodVolumeHealth {
	for _, p := range m.pods[pod.UID] {
		if !slices.Contains(p.specNames, name) {
			continue
		}
		if p.health != nil {
			return *p.health
		}
		if driver := m.sessionWith(p.volume.driver); driver.absence == nil && !driver.reportsHealth() {
			return v1.PodVolumeHealth{}
		}
	}
	for _, stored := range pod.Status.VolumeHealth {
		if stored.Name == name {
			return stored
		}
	}
	return v1.PodVolumeHealth{}
}

func (d session) reportsHealth() bool {
	return d.has(csiapi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH)
}

// planHealthChecks has a volume checked for as long as a pod wants it and its driver can
// tell. The caller holds the lock.
func (m *Manager) planHealthChecks(v *volume) {
	if !m.opts.VolumeHealth {
		return
	}
	reports := m.sessionWith(v.driver).reportsHealth()
	for _, p := range v.publications {
		switch needed := reports && p.intent == wanted; {
		case needed && p.stopChecks == nil:
			p.stopChecks = m.startChecks(func(ctx context.Context) { m.followHealth(ctx, p) })
		case !needed && p.stopChecks != nil:
			p.stopChecks()
			p.stopChecks, p.health = nil, nil
			m.opts.Wake(p.pod)
		}
	}
}

// startChecks runs follow until stop is called, or the manager ends.
func (m *Manager) startChecks(follow func(context.Context)) (stop func()) {
	stopped, stop := context.WithCancel(context.Background())
	m.tasks.Go(func(ctx context.Context) {
		defer context.AfterFunc(ctx, stop)()
		follow(logr.NewContext(stopped, logr.FromContextOrDiscard(ctx)))
	})
	return stop
}

// followHealth runs beside the volume's worker, so that a check which hangs delays no step.
func (m *Manager) followHealth(ctx context.Context, p *publication) {
	// CSI demands a back-off for a volume that the driver does not find.
	notFound := backoff.Policy{Initial: m.opts.RefreshPeriod, Max: 8 * m.opts.RefreshPeriod}
	var extra time.Duration
	for background.Sleep(ctx, time.Until(m.nextRefresh(time.Now().Add(extra)))) == nil {
		// A check that fails says nothing of the volume, so the last answer stands.
		err := m.checkHealth(ctx, p)
		if err != nil && ctx.Err() == nil {
			logr.FromContextOrDiscard(ctx).V(1).Info("Can't check a volume's health", "volume", p.name, "podUID", p.pod, "err", err)
		}
		if codeOf(err) == codes.NotFound {
			extra = notFound.Next(extra)
		} else {
			extra = 0
		}
	}
}

func (m *Manager) checkHealth(ctx context.Context, p *publication) error {
	// CSI allows one call at a time for a volume, and its pods' checks are due together.
	select {
	case p.volume.healthTurn <- struct{}{}:
		defer func() { <-p.volume.healthTurn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	driver, request := m.healthRequest(p)
	if driver.absence != nil || request == nil {
		return driver.absence
	}
	var response *csiapi.NodeGetVolumeHealthResponse
	o := driver.call(ctx, getHealth, nil, func(ctx context.Context) (err error) {
		response, err = driver.client.NodeGetVolumeHealth(ctx, request)
		return err
	})
	if o.err != nil {
		return o.err
	}
	if response.GetVolumeHealth() == nil {
		return fmt.Errorf("%s of CSI driver %s gave no volume_health", getHealth, driver.name)
	}
	conditions := conditionsOf(response.GetVolumeHealth())
	m.change(func() {
		if ctx.Err() == nil {
			m.recordHealth(p, conditions)
		}
	})
	return nil
}

// healthRequest returns no request until staging or publishing has been tried. If that
// fails or hangs, the volume's health may be the reason.
func (m *Manager) healthRequest(p *publication) (session, *csiapi.NodeGetVolumeHealthRequest) {
	m.mu.Lock()
	defer m.mu.Unlock()
	v := p.volume
	driver := m.sessionWith(v.driver)
	request := &csiapi.NodeGetVolumeHealthRequest{VolumeId: v.handle}
	switch {
	case p.published != undone, p.failure.step == publish:
		request.VolumePublishPath = m.paths.target(p.location)
	case v.staged == undone && v.failure.step != stage:
		return driver, nil
	}
	if driver.offer().stages && !p.source.inline {
		request.StagingTargetPath = v.stagingPath
	}
	return driver, request
}

// recordHealth keeps an answer, and tells of it if it is news. The caller holds the lock.
func (m *Manager) recordHealth(p *publication, conditions []v1.VolumeHealthCondition) {
	pod, name := p.source.pod, p.specNames[0]
	old := m.healthOf(pod, name)
	p.health = &v1.PodVolumeHealth{HealthConditions: conditions, LastTransitionTime: old.LastTransitionTime}
	if slices.Equal(conditions, old.HealthConditions) {
		return
	}
	if !slices.EqualFunc(conditions, old.HealthConditions, isSameCondition) {
		p.health.LastTransitionTime = metav1.Now().Rfc3339Copy()
	}
	m.opts.Wake(p.pod)

	var messages []string
	for _, c := range conditions {
		messages = append(messages, cmp.Or(c.Message, c.Reason))
	}
	if len(messages) > 0 {
		event.Pod(m.opts.Recorder, pod).Warningf("VolumeConditionAbnormal", "Volume %s: %s", name, clip(strings.Join(messages, "; ")))
	}
}

// conditionsOf returns a driver's answer with the gravest first, in a form that the API accepts.
func conditionsOf(health *csiapi.VolumeHealth) []v1.VolumeHealthCondition {
	var conditions []v1.VolumeHealthCondition
	for _, entry := range health.GetHealthStatuses() {
		status, known := healthStatuses[entry.GetStatus()]
		if !known {
			continue // CSI forbids giving it a meaning.
		}
		reason, message := fitToAPI(entry.GetReason(), entry.GetMessage())
		conditions = append(conditions, v1.VolumeHealthCondition{Status: status, Reason: reason, Message: message})
	}
	return firstDistinct(conditions, compareConditions)
}

var statusesByGravity = []v1.VolumeHealthStatusType{v1.VolumeHealthDataLoss, v1.VolumeHealthInaccessible, v1.VolumeHealthDegraded}

// compareConditions ignores messages.
func compareConditions(a, b v1.VolumeHealthCondition) int {
	return cmp.Or(
		cmp.Compare(slices.Index(statusesByGravity, a.Status), slices.Index(statusesByGravity, b.Status)),
		cmp.Compare(a.Reason, b.Reason),
	)
}

func isSameCondition(a, b v1.VolumeHealthCondition) bool { return compareConditions(a, b) == 0 }

// firstDistinct sorts conditions, and returns as many different ones as the API takes.
func firstDistinct[C any](conditions []C, compare func(a, b C) int) []C {
	slices.SortStableFunc(conditions, compare)
	conditions = slices.CompactFunc(conditions, func(a, b C) bool { return compare(a, b) == 0 })
	return slices.Clone(conditions[:min(len(conditions), maxConditions)])
}

// fitToAPI moves a reason that the API might refuse into the message.
func fitToAPI(reason, message string) (fitReason, fitMessage string) {
	if len(reason) <= maxReasonLength && validReason.MatchString(reason) {
		return reason, clip(message)
	}
	if reason != "" && message != "" {
		reason += ": "
	}
	return "Unspecified", clip(reason + message)
}

// clip returns a copy of as many whole characters as fit in a message.
func clip(text string) string {
	return strings.Clone(strings.ToValidUTF8(text[:min(len(text), maxMessageLength)], ""))
}
