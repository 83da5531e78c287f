package policy

import "fmt"

// CheckPublish returns an error if the host's own user may not have a port of the guest's opened on the host's loopback.
// That needs no ingress setting, but stays within one, and within the host's limit.
func (p *Policy) CheckPublish(port uint16) error {
	one := portRange{port, port}
	if limit := p.cfg.limits.ingress; limit != nil && !limit.covers(one) {
		return fmt.Errorf("port %d cannot be published: the host's limits.ingress is %s", port, limit)
	}
	if listed := p.set.ingress; listed != nil && !listed.covers(one) {
		return fmt.Errorf("port %d cannot be published: %s is %s; add the port to that", port, AnnotationPrefix+keyIngress, listed)
	}
	return nil
}
