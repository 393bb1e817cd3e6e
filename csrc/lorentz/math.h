// Maps a LorentzOp to its program.
#pragma once

#include "lorentz/maps.h"
#include "lorentz/steps.h"

namespace hk::HK_BACKEND {

template <class S, class Run>
void dispatch_program(LorentzOp op, bool backward, Run run) {
  const auto run_direction = [&]<class Op>(Op) {
    backward ? run(Backward<Op>{}) : run(Forward<Op>{});
  };
  // clang-format off
  switch (op) {
    case LorentzOp::expmap0:       return run_direction(Expmap0{});
    case LorentzOp::logmap0:       return run_direction(Logmap0{});
    case LorentzOp::projx:         return run_direction(Projx{});
    case LorentzOp::expmap:        return run_direction(Expmap{});
    case LorentzOp::logmap:        return run_direction(Logmap{});
    case LorentzOp::transp:        return run_direction(Transp{});
    case LorentzOp::proju:         return run_direction(ToTangent<1>{});
    case LorentzOp::egrad2rgrad:   return run_direction(ToTangent<-1>{});
    case LorentzOp::dist0:         return run_direction(Dist0{});
    case LorentzOp::dist:          return run_direction(Dist{});
    case LorentzOp::sqdist:        return run_direction(Sqdist{});
    case LorentzOp::tangent_dist:  return run_direction(TangentDist{});
    case LorentzOp::inner:         return run_direction(Inner{});
    case LorentzOp::arcosh:        return run_direction(Arcosh{});
    case LorentzOp::sgd_step:      return run(Step<LorentzOp::sgd_step>{});
    case LorentzOp::momentum_step: return run(Step<LorentzOp::momentum_step>{});
    case LorentzOp::adam_step:     return run(Step<LorentzOp::adam_step>{});
    default:                       break;
  }
  if constexpr (!is_half<S>) switch (op) {
    case LorentzOp::normalize:          return run_direction(Normalize{});
    case LorentzOp::transp0:            return run_direction(Transp0{});
    case LorentzOp::to_poincare:        return run_direction(ToPoincare{});
    case LorentzOp::from_poincare:      return run_direction(FromPoincare{});
    case LorentzOp::normalize_timelike: return run_direction(NormalizeTimelike{});
    case LorentzOp::expmap0_biased:     return run_direction(Expmap0Biased{});
    default:                            break;
  }
  // clang-format on
}

}  // namespace hk::HK_BACKEND
