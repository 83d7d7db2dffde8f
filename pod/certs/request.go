package certs

import (
	"context"
	"errors"
	"fmt"
	"time"

	certificates "k8s.io/api/certificates/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/nodekit/nodekit/internal/apicall"
	"github.com/nodekit/nodekit/internal/wallclock"
)

const requestResource = "podcertificaterequests"

// issued is a key and its certificate, in PEM.
type issued struct {
	key, chain []byte
	// refreshAge counts from requested. So the node's clock need not agree with the signer's.
	requested  wallclock.Instant
	refreshAge time.Duration
}

// refusalError says that a signer has denied a request, or failed it.
type refusalError struct {
	request   string
	condition metav1.Condition
}

func (e *refusalError) Error() string {
	return fmt.Sprintf("PodCertificateRequest %q is %s: reason=%q message=%q", e.request, e.condition.Type, e.condition.Reason, e.condition.Message)
}

// request makes one PodCertificateRequest, and waits for the signer.
func (r *refresher) request(ctx context.Context, key *privateKey) (*issued, error) {
	requested := wallclock.Now(ctx)
	name, err := r.create(ctx, key)
	if err != nil {
		return nil, err
	}
	answered, err := r.awaitSigner(ctx, name)
	if err != nil {
		return nil, err
	}
	if verdict := verdictOf(answered); verdict.Type != certificates.PodCertificateRequestConditionTypeIssued {
		return nil, &refusalError{name, *verdict}
	}

	chain := decodeCertificates(answered.Status.CertificateChain)
	if len(chain) == 0 || !key.isCertifiedBy([]byte(chain[0])) || answered.Status.BeginRefreshAt == nil {
		return nil, fmt.Errorf("PodCertificateRequest %q lacks a certificate for its key, or beginRefreshAt", name)
	}
	refreshAge := answered.Status.BeginRefreshAt.Sub(answered.CreationTimestamp.Time)
	return &issued{key: key.pem, chain: encodeCertificates(chain), requested: requested, refreshAge: refreshAge}, nil
}

func (r *refresher) create(ctx context.Context, key *privateKey) (name string, err error) {
	ctx, cancel := context.WithTimeout(ctx, apicall.MaxTimeout)
	defer cancel()
	resource, err := r.api.find(ctx, requestResource)
	if err != nil {
		return "", err
	}
	request, err := r.describe(ctx)
	if err != nil {
		return "", err
	}
	request.APIVersion, request.Kind = resource.GroupVersion().String(), "PodCertificateRequest"
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(request)
	if err != nil {
		return "", err
	}
	if err := key.prove(content["spec"].(map[string]any), resource.Version, r.pod.UID); err != nil {
		return "", err
	}
	created, err := r.api.objects.Resource(resource).Namespace(r.pod.Namespace).Create(ctx, &unstructured.Unstructured{Object: content}, metav1.CreateOptions{})
	if err != nil {
		return "", fmt.Errorf("creating a PodCertificateRequest: %w", err)
	}
	return created.GetName(), nil
}

// describe returns a request that lacks only its key.
func (r *refresher) describe(ctx context.Context) (*certificates.PodCertificateRequest, error) {
	pod, node := r.pod, r.node()
	if node.UID == "" {
		return nil, errors.New("the Node has not been registered yet")
	}
	account, err := r.accounts.ServiceAccounts(pod.Namespace).Get(ctx, pod.Spec.ServiceAccountName, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("reading the pod's service account: %w", err)
	}
	return &certificates.PodCertificateRequest{
		ObjectMeta: metav1.ObjectMeta{
			Namespace:       pod.Namespace,
			GenerateName:    "req-",
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID}},
		},
		Spec: certificates.PodCertificateRequestSpec{
			SignerName:                r.projection.SignerName,
			PodName:                   pod.Name,
			PodUID:                    pod.UID,
			ServiceAccountName:        account.Name,
			ServiceAccountUID:         account.UID,
			NodeName:                  types.NodeName(node.Name),
			NodeUID:                   node.UID,
			MaxExpirationSeconds:      r.projection.MaxExpirationSeconds,
			UnverifiedUserAnnotations: r.projection.UserAnnotations,
		},
	}, nil
}

// awaitSigner returns the request once it has a verdict.
func (r *refresher) awaitSigner(ctx context.Context, name string) (answered *certificates.PodCertificateRequest, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	// A node may list only by its own name.
	selector := fields.Set{"spec.nodeName": r.node().Name, metav1.ObjectNameField: name}.String()
	requests := &collection{api: r.api, resource: requestResource, namespace: r.pod.Namespace}
	follow(ctx, requests, selector, func(found []certificates.PodCertificateRequest, err error) {
		switch {
		case ctx.Err() != nil:
		case err != nil:
			r.report(ctx, err)
		case len(found) == 0:
			cancel(errors.New("the PodCertificateRequest was deleted before its signer answered"))
		case verdictOf(&found[0]) != nil:
			answered = &found[0]
			cancel(nil)
		}
	})
	if answered == nil {
		return nil, context.Cause(ctx)
	}
	return answered, nil
}

// verdictOf returns the signer's condition, or nil while there is none.
func verdictOf(request *certificates.PodCertificateRequest) *metav1.Condition {
	for i, condition := range request.Status.Conditions {
		switch condition.Type {
		case certificates.PodCertificateRequestConditionTypeIssued,
			certificates.PodCertificateRequestConditionTypeDenied,
			certificates.PodCertificateRequestConditionTypeFailed:
			return &request.Status.Conditions[i]
		}
	}
	return nil
}
