package source

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/nodekit/nodekit/internal/podspec"
)

func (v *validator) container(at *field.Path, c podspec.Container) {
	v.format(at.Child("name"), c.Name, validation.IsDNS1123Label(c.Name))
	unique(v, at.Child("name"), c.Name, v.containers)
	v.require(c.Image != "", at.Child("image"))
	v.check(c.Image == strings.TrimSpace(c.Image), at.Child("image"), c.Image, "must not begin or end with white space")
	v.pullPolicy(at.Child("imagePullPolicy"), c.ImagePullPolicy)
	oneOf(v, at.Child("terminationMessagePolicy"), c.TerminationMessagePolicy,
		v1.TerminationMessageReadFile, v1.TerminationMessageFallbackToLogsOnError)
	v.noAPIObject(len(c.EnvFrom) > 0, at.Child("envFrom"))
	for i, env := range c.Env {
		v.env(at.Child("env").Index(i), env)
	}
	v.ports(at.Child("ports"), c)
	v.mounts(at, c.Container)
	v.resources(at.Child("resources"), &c.Resources)
	v.restartRules(at, c.Container)
	v.containerSecurity(at.Child("securityContext"), c.SecurityContext)

	const notForInit = "an init container can have it only with restartPolicy Always"
	for name, probe := range map[string]*v1.Probe{"startupProbe": c.StartupProbe, "livenessProbe": c.LivenessProbe, "readinessProbe": c.ReadinessProbe} {
		if probe != nil {
			v.forbid(c.Kind == podspec.Init, at.Child(name), notForInit)
			v.probe(at.Child(name), probe, name == "readinessProbe")
		}
	}
	if c.Lifecycle != nil {
		v.forbid(c.Kind == podspec.Init, at.Child("lifecycle"), notForInit)
		v.handler(at.Child("lifecycle", "postStart"), c.Lifecycle.PostStart)
		v.handler(at.Child("lifecycle", "preStop"), c.Lifecycle.PreStop)
	}
}

func (v *validator) pullPolicy(at *field.Path, policy v1.PullPolicy) {
	oneOf(v, at, policy, v1.PullAlways, v1.PullIfNotPresent, v1.PullNever)
}

func (v *validator) env(at *field.Path, env v1.EnvVar) {
	v.format(at.Child("name"), env.Name, validation.IsRelaxedEnvVarName(env.Name))
	from := env.ValueFrom
	if from == nil {
		return
	}
	at = at.Child("valueFrom")
	v.forbid(env.Value != "", at, "can't be set together with value")
	v.union(at, *from)
	v.noAPIObject(from.ConfigMapKeyRef != nil, at.Child("configMapKeyRef"))
	v.noAPIObject(from.SecretKeyRef != nil, at.Child("secretKeyRef"))
	v.fieldRef(at.Child("fieldRef"), from.FieldRef,
		"spec.nodeName", "spec.serviceAccountName", "status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs")
	v.resourceRef(at.Child("resourceFieldRef"), from.ResourceFieldRef)
	if ref := from.FileKeyRef; ref != nil {
		v.volumeName(at.Child("fileKeyRef", "volumeName"), ref.VolumeName)
		v.localPath(at.Child("fileKeyRef", "path"), ref.Path)
	}
}

// fieldRef allows the pod's identity, one label or annotation, and the given paths.
func (v *validator) fieldRef(at *field.Path, ref *v1.ObjectFieldSelector, others ...string) {
	if ref == nil {
		return
	}
	oneOf(v, at.Child("apiVersion"), ref.APIVersion, "v1")
	name, key, _ := strings.Cut(ref.FieldPath, "['")
	if key, ok := strings.CutSuffix(key, "']"); ok && (name == "metadata.labels" || name == "metadata.annotations") {
		v.format(at.Child("fieldPath"), ref.FieldPath, validation.IsQualifiedName(strings.ToLower(key)))
		return
	}
	oneOf(v, at.Child("fieldPath"), ref.FieldPath, append(others, "metadata.name", "metadata.namespace", "metadata.uid")...)
}

func (v *validator) ports(at *field.Path, c podspec.Container) {
	names, hostPorts := sets.New[string](), v.hostPorts
	if c.Kind != podspec.App {
		hostPorts = sets.New[v1.ContainerPort]() // as the API server has it
	}
	for i, port := range c.Ports {
		at := at.Index(i)
		if port.Name != "" {
			v.format(at.Child("name"), port.Name, validation.IsValidPortName(port.Name))
			unique(v, at.Child("name"), port.Name, names)
		}
		v.port(at.Child("containerPort"), intstr.FromInt32(port.ContainerPort))
		oneOf(v, at.Child("protocol"), port.Protocol, v1.ProtocolTCP, v1.ProtocolUDP, v1.ProtocolSCTP)
		if port.HostPort == 0 {
			continue
		}
		at = at.Child("hostPort")
		v.port(at, intstr.FromInt32(port.HostPort))
		v.check(!v.pod.Spec.HostNetwork || c.Kind != podspec.App || port.HostPort == port.ContainerPort,
			at, port.HostPort, "must equal containerPort on the host's network")
		binding := v1.ContainerPort{HostIP: port.HostIP, HostPort: port.HostPort, Protocol: port.Protocol}
		v.check(!hostPorts.Has(binding), at, port.HostPort, "is used twice")
		hostPorts.Insert(binding)
	}
}

func (v *validator) port(at *field.Path, port intstr.IntOrString) {
	if port.Type == intstr.String {
		v.format(at, port.StrVal, validation.IsValidPortName(port.StrVal))
	} else {
		v.format(at, port.IntVal, validation.IsValidPortNum(int(port.IntVal)))
	}
}

func (v *validator) restartRules(at *field.Path, c *v1.Container) {
	if c.RestartPolicy != nil {
		oneOf(v, at.Child("restartPolicy"), *c.RestartPolicy,
			v1.ContainerRestartPolicyAlways, v1.ContainerRestartPolicyOnFailure, v1.ContainerRestartPolicyNever)
	}
	v.require(c.RestartPolicy != nil || len(c.RestartPolicyRules) == 0, at.Child("restartPolicy"))
	for i, rule := range c.RestartPolicyRules {
		at := at.Child("restartPolicyRules").Index(i)
		oneOf(v, at.Child("action"), rule.Action, v1.ContainerRestartRuleActionRestart, v1.ContainerRestartRuleActionRestartAllContainers)
		v.require(rule.ExitCodes != nil, at.Child("exitCodes"))
		if rule.ExitCodes != nil {
			oneOf(v, at.Child("exitCodes", "operator"), rule.ExitCodes.Operator,
				v1.ContainerRestartRuleOnExitCodesOpIn, v1.ContainerRestartRuleOnExitCodesOpNotIn)
		}
	}
}

func (v *validator) probe(at *field.Path, probe *v1.Probe, readiness bool) {
	v.union(at, probe.ProbeHandler)
	v.actions(at, probe.Exec, probe.HTTPGet, probe.TCPSocket)
	if probe.GRPC != nil {
		v.port(at.Child("grpc", "port"), intstr.FromInt32(probe.GRPC.Port))
	}
	for name, value := range map[string]int32{
		"initialDelaySeconds": probe.InitialDelaySeconds, "timeoutSeconds": probe.TimeoutSeconds, "periodSeconds": probe.PeriodSeconds,
		"successThreshold": probe.SuccessThreshold, "failureThreshold": probe.FailureThreshold,
	} {
		v.check(value >= 0, at.Child(name), value, "must not be negative")
	}
	v.check(readiness || probe.SuccessThreshold == 1, at.Child("successThreshold"), probe.SuccessThreshold, "must be 1")
	if grace := probe.TerminationGracePeriodSeconds; grace != nil {
		v.forbid(readiness, at.Child("terminationGracePeriodSeconds"), "a readiness probe stops nothing")
		v.check(*grace > 0, at.Child("terminationGracePeriodSeconds"), *grace, "must be positive")
	}
}

func (v *validator) handler(at *field.Path, handler *v1.LifecycleHandler) {
	if handler == nil {
		return
	}
	v.union(at, *handler)
	v.actions(at, handler.Exec, handler.HTTPGet, handler.TCPSocket)
	if sleep := handler.Sleep; sleep != nil {
		v.check(sleep.Seconds >= 0 && sleep.Seconds <= *v.pod.Spec.TerminationGracePeriodSeconds,
			at.Child("sleep", "seconds"), sleep.Seconds, "must be between 0 and terminationGracePeriodSeconds")
	}
}

func (v *validator) actions(at *field.Path, exec *v1.ExecAction, get *v1.HTTPGetAction, tcp *v1.TCPSocketAction) {
	if exec != nil {
		v.require(len(exec.Command) > 0, at.Child("exec", "command"))
	}
	if tcp != nil {
		v.port(at.Child("tcpSocket", "port"), tcp.Port)
	}
	if get != nil {
		at := at.Child("httpGet")
		v.port(at.Child("port"), get.Port)
		oneOf(v, at.Child("scheme"), get.Scheme, v1.URISchemeHTTP, v1.URISchemeHTTPS)
		for i, header := range get.HTTPHeaders {
			v.format(at.Child("httpHeaders").Index(i).Child("name"), header.Name, validation.IsHTTPHeaderName(header.Name))
		}
	}
}
